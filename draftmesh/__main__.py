import signal


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C in these imports prints a traceback
    from draftmesh.tools.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
