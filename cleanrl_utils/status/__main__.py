from cleanrl_utils.status import main
from cleanrl_utils.system import _commands

if __name__ == "__main__":
    _commands.run(main)
