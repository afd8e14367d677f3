from cleanrl_utils import cli
from cleanrl_utils.benchmark import sweep

if __name__ == "__main__":
    cli.run(sweep)
