"""Addresses for the tests of trust, which never checks a signature."""

HOST, OWNER, ALICE, BOB = ("0x" + digit * 64 for digit in "12ab")


def stranger(number):
    return f"0xee{number:062x}"
