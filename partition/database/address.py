"""Where a database is: what its driver is told, and what messages and files may say of it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from graphshard.errors import InputError
from graphshard.partition.config.sources import LOGIN, VARIABLE, is_url, passwords_in, without_password

POSTGRESQL = "postgresql"
SQLITE = "sqlite"
_OTHER_SCHEMES = {"postgres": POSTGRESQL, "sqlite3": SQLITE}


@dataclass(frozen=True)
class Address:
    """A database's URL or file. As text it has no password."""

    driver: str
    shown: str
    file: Path | None = None
    url: str = field(default="", repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, text: str, base: Path, driver: str | None = None) -> "Address":
        """`text` is a URL, or a path from `base`. `driver` is by default the URL's scheme, and for a file SQLite."""
        secrets = passwords_in(text)
        shown = without_password(text)
        if VARIABLE.fullmatch(text):  # such as ${DATABASE_URL}
            text = _value_of(text[2:-1])
            secrets = passwords_in(text)
        if not is_url(text):
            return _of_file(base / Path(text).expanduser(), driver or SQLITE)

        scheme, _, rest = text.partition("://")
        name = scheme.lower().partition("+")[0]  # SQLAlchemy adds its own driver, as in postgresql+psycopg
        name = _OTHER_SCHEMES.get(name, name)
        if name == SQLITE:
            relative = base / rest.removeprefix("/")  # which SQLAlchemy means by three slashes, and ADBC does not
            return _of_file(relative if relative.exists() else base / rest, SQLITE)
        if not re.fullmatch(r"\w+", driver or name, re.ASCII):
            raise InputError(f"{shown} is no database's URL. Write it like postgresql://user@host:5432/name.")

        url = _with_escaped_password(f"{name}://{rest}" if name == POSTGRESQL else text)
        url = VARIABLE.sub(lambda found: quote(_value_of(found[1]), safe=""), url)
        return cls(driver or name, shown, url=url, secrets=(*secrets, *passwords_in(url)))

    def __str__(self) -> str:
        return self.shown

    def censored(self, message: str) -> str:
        """A driver's message without the password."""
        for secret in sorted({*self.secrets, *map(unquote, self.secrets)}, key=len, reverse=True):
            message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", message)
        return message


def _of_file(path: Path, driver: str) -> Address:
    shown = without_password(str(path))
    if not path.is_file():  # a driver would make one
        raise InputError(f"There is no database at {shown}. Give its file, or a URL like postgresql://host/name.")
    return Address(driver, shown, file=path)


def _value_of(variable: str) -> str:
    if variable not in os.environ:
        raise InputError(f"The database's URL names the environment variable {variable}, which is not set. Set it.")
    return os.environ[variable]


def _with_escaped_password(url: str) -> str:
    """A driver would take what follows a bare @ or / in a password for the host, and print it."""
    login = LOGIN.match(url)
    if login is None or VARIABLE.fullmatch(login["password"]):
        return url
    password = quote(unquote(login["password"]), safe="")
    return url[: login.start("password")] + password + url[login.end("password") :]
