from cleanrl_utils import cli
from cleanrl_utils.status import main

if __name__ == "__main__":
    cli.run(main)
