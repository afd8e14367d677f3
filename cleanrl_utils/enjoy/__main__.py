from cleanrl_utils import cli
from cleanrl_utils.enjoy import Args, enjoy

if __name__ == "__main__":
    cli.main(Args, enjoy)
