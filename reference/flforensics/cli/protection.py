"""How a new key is kept, and asking a person for a passphrase."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flforensics.errors import InputError
from flforensics.stores.keys import PASSPHRASE, KeyFolder, Protection, Token

if TYPE_CHECKING:
    from flforensics.stores.federation import Federation


def _prompt(question: str, twice: bool = False) -> str | None:
    if not sys.stdin.isatty():
        return None
    try:
        return str(typer.prompt(question, hide_input=True, confirmation_prompt=twice, err=True))
    except UnicodeDecodeError as error:
        raise InputError(
            f"the typed passphrase is not valid {error.encoding}; check that the terminal's "
            "encoding matches the locale"
        ) from None


@cache
def _ask(keys: Path) -> str | None:
    return _prompt(f"Passphrase of {keys.parent.name}")


def attended(folder: Path) -> "Federation":
    """Its keys ask for their passphrase, if there is a terminal."""
    from flforensics.stores.federation import Federation

    return Federation(folder, _ask)


@dataclass(frozen=True)
class KeyOptions:
    passphrase: Annotated[
        bool | None,
        typer.Option(
            "--passphrase/--no-passphrase",
            help=f"Encrypt the new key, under {PASSPHRASE} or what you type. "
            "Default: keep it as the party's last key is kept.",
        ),
    ] = None
    pkcs11_module: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, metavar="LIB.so", help="Make the key on a PKCS#11 token."
        ),
    ] = None
    pkcs11_token: Annotated[
        str | None, typer.Option(metavar="LABEL", help="Which token. PIN: FLF_PKCS11_PIN.")
    ] = None

    def refuse(self) -> None:
        if self != KeyOptions():
            raise InputError("a request's key exists already; passphrase and token need --party")

    def protection(self, keys: KeyFolder | None = None) -> Protection:
        """By default like the last of `keys`, so that a rotation never weakens it unasked."""
        if self.pkcs11_module or self.pkcs11_token:
            if not (self.pkcs11_module and self.pkcs11_token) or self.passphrase:
                raise InputError("a token needs --pkcs11-module and --pkcs11-token, no passphrase")
            return Token(str(self.pkcs11_module.absolute()), self.pkcs11_token)
        wanted = keys.newest_protection() if keys and self.passphrase is None else self.passphrase
        if wanted is not True:
            return wanted or None
        passphrase = os.environ.get(PASSPHRASE)
        if not passphrase and keys and keys.find_encrypted_key():
            passphrase = _ask(keys.folder)  # `KeyFolder.generate` checks it against that key
        passphrase = passphrase or _prompt("Passphrase for the new key", twice=True)
        if not passphrase:
            raise InputError(f"there is no terminal to ask for the passphrase; set {PASSPHRASE}")
        if len(os.fsencode(passphrase)) > 1023:
            raise InputError("a passphrase has at most 1023 bytes")
        return passphrase
