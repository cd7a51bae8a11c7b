"""Run in cwt's own environment: for each [key, key id, envelope] read, say whether it verifies."""

import json
import sys

from cwt import COSE, COSEKey, VerifyError

SIGN1_TAG = b"\xd2"  # cwt takes only tagged messages


def verifies(public_key, key_id, envelope):
    # An OKP key on Ed25519, for algorithm -19.
    key = COSEKey.new({1: 1, 2: key_id, 3: -19, -1: 6, -2: public_key})
    try:
        COSE.new().decode(SIGN1_TAG + envelope, key)
    except VerifyError:
        return False
    return True


if __name__ == "__main__":
    print(json.dumps([verifies(*map(bytes.fromhex, each)) for each in json.load(sys.stdin)]))
