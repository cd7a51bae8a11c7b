from flforensics.audit import Verdict

DONE, FAILED, UNUSABLE, UNRESOLVED, BUG = 0, 1, 2, 3, 70
OF_VERDICT = {Verdict.VERIFIED: DONE, Verdict.VIOLATED: FAILED, Verdict.UNRESOLVED: UNRESOLVED}
