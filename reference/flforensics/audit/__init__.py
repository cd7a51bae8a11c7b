"""The auditor: from evidence files and the authority's public key to a verdict.

A `proven` finding rests only on signatures and on bytes that a signature reaches through hashes.
What a file lacks, or where it puts something, can at most make a finding `altered` or `missing`.
"""

from flforensics.audit.auditor import audit
from flforensics.audit.findings import Finding, Strength, Verdict
from flforensics.audit.result import Audit

__all__ = ["Audit", "Finding", "Strength", "Verdict", "audit"]
