"""What it takes to open the runs and models of earlier releases with today's scripts."""

# A model from before one of these flags existed was trained with this value, which is not the flag's default.
FLAGS = {"grey_first": False}

# The scripts of release 5925741 had no `make_network`. These names held their playing code.
FIRST_NAMES = ("QNetwork", "make_env", "Agent", "make_envs")

# Digests of the playing code of released scripts, which today's scripts replace.
PLAYERS = {
    *("63f14b7ef740b757", "93493abe937c441b"),  # 5925741
    *("69202c386667b6ad", "b6dec0fe7e072496", "81406a62a1d07a9b"),  # 66af77f
    *("bd682dc0247cb358", "1344d2d10f5d3fc0", "c9f959a3a6ad9967"),
}
