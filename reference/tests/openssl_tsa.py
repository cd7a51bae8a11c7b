"""An RFC 3161 authority, run by `openssl ts`."""

import subprocess

from deployment import need

NEW = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -config tsa.cnf"
CONFIG = """
[req]
distinguished_name = req
[root]
basicConstraints = critical,CA:true
keyUsage = critical,keyCertSign
[leaf]
extendedKeyUsage = critical,timeStamping
[tsa]
default_tsa = tsa
serial = serial
signer_cert = leaf.pem
signer_key = leaf.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
"""


class Authority:
    def __init__(self, folder):
        self._folder = folder
        (folder / "tsa.cnf").write_text(CONFIG)
        for name, issuer in (("root", ""), ("leaf", "-CA root.pem -CAkey root.key")):
            files = f"-keyout {name}.key -out {name}.pem {issuer}"
            self._openssl(f"{NEW} -subj /CN={name} -extensions {name} {files}")
        self.root = self._openssl("x509 -in root.pem -outform DER")

    def _openssl(self, arguments):
        need("openssl")
        command = ["openssl", *arguments.split()]
        return subprocess.run(command, cwd=self._folder, check=True, capture_output=True).stdout

    def stamp(self, query):
        (self._folder / "query").write_bytes(query)
        return self._openssl("ts -reply -config tsa.cnf -queryfile query")
