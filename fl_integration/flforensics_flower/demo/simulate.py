"""The demo's training process. Its argument is the federation folder."""

import os
import sys

from flforensics_flower.demo.app import client_app, server_app
from flforensics_flower.demo.setup import CLIENTS
from flforensics_flower.isolation import simulate
from flforensics_flower.locate import ENVIRONMENT

if __name__ == "__main__":
    os.environ[ENVIRONMENT] = sys.argv[1]
    simulate(server_app, client_app, CLIENTS)
