import json
import sys

from flforensics_conformance.adapter.dispatch import answer

if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(answer(json.loads(line))), flush=True)
