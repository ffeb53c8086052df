"""`python -m rankd` runs the same command line as `rankd`."""

from rankd.cli.main import main

if __name__ == "__main__":
    main()
