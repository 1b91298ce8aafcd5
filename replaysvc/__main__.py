import sys

from replaysvc.cli import main

if __name__ == "__main__":
    sys.exit(main())
