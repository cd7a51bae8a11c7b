/* From commitment to finding, under a Byzantine server (WIT-1 to WIT-10, CLI-3 to CLI-5).
 *
 * The witness and client 0 are honest. The server, client 1 and the network are Byzantine.
 * Endorsing reads only a manifest, which never changes, and nothing else reads an endorsement.
 * So proposals can wait until all commitments are in, and each round is then audited in turn.
 *
 * Inside a d_step, an `if` takes the first branch that applies.
 */
#include "common.pml"

mtype = {
  admission, same_admission, receipt, same_receipt, manifest, same_manifest, endorsement,
  same_endorsement, commitment, same_commitment, unreachable
};
/* What is wrong with a commitment. */
mtype = { sound, stale, old_sequence, other_opening };
/* What a summary says of a client. */
mtype = { absent, used, not_received };

/* A round's age, in ticks. One tick is longer than the skew and the shortest window. */
#define WINDOW 1
#define OVERDUE 2

typedef Round {
  /* The witness's store. */
  bool admitted, closed;
  byte age;
  byte witnessed[CLIENTS];  /* the update that has the receipt */
  byte listed;              /* the manifest's clients */
  bool conflict;            /* it holds two conflicting records by the server */
  /* The honest client's store. */
  byte update;
  bool deleted, has_receipt;
  /* What was ever signed, whoever has forgotten it since. */
  byte updates[CLIENTS];
  byte receipts
};
Round round[ROUNDS + 1];
#define R round[r]

byte overtaken;  /* clients whose receipt of round 1 is younger than the opening of round 2 */

/* What the witness holds on the round that is being sealed. */
typedef Proposal { mtype says[CLIENTS]; bool linked };
Proposal proposal[2];
byte proposals, chosen;  /* `chosen` counts from 1; the endorsed anchor becomes final */
bool endorsed_before = true, anchor_before = true, clock_disputed;

bool unaccounted, framed;
bool clean = true, finished, omission_proven, client_proven;

byte r, c, u, p, messages, omitted, invented, disputed, uses;
bool unlinked;
mtype flaw, decision;

inline end_step() {
  c = 0; u = 0; p = 0; messages = 0; flaw = 0; decision = 0;
  COUNT_STEP
}

/* WIT-1. `u` says whether the opening is a second one for its round. */
inline admit() {
  if
  :: R.admitted && u -> decision = equivocation; R.conflict = true
  :: R.admitted -> decision = same_admission
  :: r > 1 && !round[r - 1].admitted -> decision = out_of_order
  :: else -> decision = admission; R.admitted = true
  fi
}

#ifdef RECEIPT_AFTER_CLOSE
#define TOO_LATE (R.age == OVERDUE)
#else
#define TOO_LATE (R.age == OVERDUE || R.closed)
#endif

/* WIT-4 to WIT-7, for update `u` of client `c`. */
inline witness() {
  if
  :: !R.admitted -> decision = unknown_round
  :: flaw == other_opening -> decision = wrong_opening
  :: else ->
    R.updates[c] = R.updates[c] | BIT(u);
    if
    :: R.witnessed[c] == u -> decision = same_receipt
    :: R.witnessed[c] -> decision = equivocation
    :: TOO_LATE -> decision = round_closed
    :: flaw == stale -> decision = clock_skew
    :: r == 1 && round[2].witnessed[c] -> decision = replayed
    :: r == 2 && round[1].witnessed[c] && flaw == old_sequence -> decision = replayed
    :: else ->
      decision = receipt; R.witnessed[c] = u; R.receipts = R.receipts | BIT(c);
      overtaken = overtaken | (r == 1 && round[2].admitted -> BIT(c) : 0)
    fi
  fi
}

/* WIT-8 */
inline close() {
  if
  :: !R.admitted -> decision = unknown_round
  :: R.closed -> decision = same_manifest
  :: R.age < WINDOW && !(R.witnessed[0] && R.witnessed[1]) -> decision = too_early
  :: else ->
    decision = manifest; R.closed = true;
    R.listed = (R.witnessed[0] != 0) | (R.witnessed[1] != 0) << 1
  fi
}

/* CLI-1 and CLI-3. Training a second time would give another update. */
inline train() {
  if
  :: R.age == OVERDUE -> decision = round_closed
  :: (r == 1 && round[2].update) || R.deleted -> decision = out_of_order
  :: R.update -> decision = same_commitment
  :: else ->
    decision = commitment; R.update = (R.updates[0] -> 2 : 1);
    R.updates[0] = R.updates[0] | BIT(R.update)
  fi
}

/* One request and its answer. The network carries `messages` more, then loses the rest. */
inline offer() {
  u = R.update; flaw = sound;
  if :: messages >= 1 -> witness(); printf(" %e", decision) :: else fi;
  if :: messages >= 2 -> messages = messages - 2 :: else -> decision = unreachable fi
}

/* CLI-4, CLI-5 and CLI-7. The commitment is dated as it is sent, so it is never stale. */
inline submit() {
  offer();
  R.deleted = R.deleted || decision == round_closed;
  R.has_receipt = decision == receipt || decision == same_receipt;
  printf(" holds %d\n", R.has_receipt)
}

#define NEW proposal[proposals]
#define SAME(x, y) (x.says[0] == y.says[0] && x.says[1] == y.says[1] && x.linked == y.linked)

/* WIT-9 and WIT-10. What it refuses, it keeps as an exhibit. */
inline endorse() {
  R.conflict = R.conflict || !SAME(NEW, proposal[0]);
  if
  :: !endorsed_before -> decision = out_of_order
  :: !NEW.linked -> decision = mismatch
  :: chosen -> decision = (SAME(NEW, proposal[chosen - 1]) -> same_endorsement : equivocation)
  :: else -> decision = endorsement; chosen = proposals + 1
  fi
}

#include "auditor.pml"

inline choose_round() {
  if :: r = 1 :: round[2].admitted || RARELY -> r = 2 fi
}

inline choose_disposition(client) {
  if
  :: NEW.says[client] = (HAS(R.listed, client) -> used : absent)
  :: NEW.says[client] = (HAS(R.listed, client) -> absent : used)
  :: NEW.says[client] = not_received
  fi
}

active proctype adversary() {
  do
  :: atomic {
      AT_FIRST && (!round[1].admitted || RARELY || (!round[2].admitted && round[1].receipts)) ->
      choose_round();
      if :: u = 0 :: RARELY && R.admitted -> u = 1 fi;
      d_step { admit(); printf("open %d %d -> %e\n", r, u, decision); r = 0; end_step() }
    }
  :: atomic {
      AT_FIRST && round[1].admitted && (!round[1 + round[2].admitted].update || RARELY) ->
      if :: r = 1 :: round[2].admitted -> r = 2 fi;
      d_step { train(); printf("train %d -> %e\n", r, decision); r = 0; end_step() }
    }
  :: atomic {
      if
      :: AT_FIRST && round[1].update && !round[1].has_receipt -> r = 1
      :: AT_FIRST && round[2].update && !round[2].has_receipt -> r = 2
      fi;
      if :: messages = 0 :: messages = 1 :: messages = 2 fi;
      d_step { printf("submit %d %d ->", r, messages); submit(); r = 0; end_step() }
    }
  :: atomic {
      AT_FIRST -> choose_round();
      if :: u = 1 :: RARELY -> u = 2 fi;
      if
      :: flaw = sound
      :: if :: flaw = stale :: flaw = old_sequence :: flaw = other_opening fi
      fi;
      d_step {
        c = 1; witness();
        printf("commit %d %d %e -> %e\n", r, u, flaw, decision);
        r = 0; end_step()
      }
    }
  :: atomic {
      AT_FIRST -> choose_round();
      d_step {
        close(); printf("close %d -> %e %d\n", r, decision, R.listed); r = 0; end_step()
      }
    }
  :: d_step {
      AT_FIRST && (RARELY || (round[2].receipts && !round[2].age)) ->
      for (r : 1 .. ROUNDS) { R.age = R.age + (R.admitted && R.age < OVERDUE) }
      printf("tick -> passed\n"); r = 0; end_step()
    }
  :: d_step {  /* the witness closes what is overdue, unasked */
      AT_FIRST && RARELY ->
      for (r : 1 .. ROUNDS) { if :: R.age == OVERDUE -> close() :: else fi }
      printf("expire -> closed %d %d\n", round[1].closed, round[2].closed); r = 0; end_step()
    }
  :: d_step {
      AT_FIRST && RARELY -> printf("crash witness -> restarted\n");
#ifdef RECEIPT_NOT_STORED
      for (r : 1 .. ROUNDS) { R.witnessed[0] = 0; R.witnessed[1] = 0 }
#endif
      r = 0; end_step()
    }
  :: d_step {
      AT_FIRST && RARELY -> printf("crash client-0 -> restarted\n");
#ifdef COMMITMENT_NOT_STORED
      round[1].update = 0; round[2].update = 0;
#endif
      end_step()
    }
  :: d_step { AT_LAST -> keep_evidence(); r = 1; end_step() }; break
  od;

  do
  :: atomic {
      r <= ROUNDS && R.closed && proposals < 2 ->
      if
      :: choose_disposition(0); choose_disposition(1)
      :: proposals -> NEW.says[0] = proposal[0].says[0]; NEW.says[1] = proposal[0].says[1]
      fi;
      if :: NEW.linked = true :: proposals || RARELY -> NEW.linked = false fi;
      d_step {
        endorse();
        printf("propose %d %e %e %d -> %e\n", r, NEW.says[0], NEW.says[1], NEW.linked, decision);
        proposals++; end_step()
      }
    }
  :: d_step {
      r <= ROUNDS && (!R.closed || proposals || RARELY) -> audit(); next_round(); end_step()
    }
  :: r > ROUNDS -> break
  od
}

ltl accounted { [] !unaccounted }
ltl fairness { [] !framed }

/* Each of these must fail: its counterexample shows that the state is reached. */
ltl reach_all_used { [] !(finished && clean) }
ltl reach_omission_proven { [] !omission_proven }
ltl reach_client_proven { [] !client_proven }
ltl reach_receipt_lost { [] !(round[2].closed && round[2].listed == 3 && !round[2].has_receipt) }
