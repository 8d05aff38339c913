from typing import NoReturn

from unleak.shadowing import put_standard_library_first


def main() -> NoReturn:
    put_standard_library_first()
    from unleak.cli.main import entry_point

    entry_point()


if __name__ == "__main__":
    main()
