/* An honest server takes two rounds and the end record to finality (SRV-8, SRV-10, SRV-11).
 *
 * The witness, both clients and three validators are honest. The fourth validator says anything,
 * or nothing. Until the network is `calm`, any message may be lost and any party may crash.
 *
 * Inside a d_step, an `if` takes the first branch that applies.
 */
#include "common.pml"

mtype = {
  admission, receipt, manifest, endorsement, vote, stray_vote, no_vote, silence, unreachable
};
/* Where the server's attempt to settle its backlog stands. */
mtype = { idle, closing, endorsing, hasty, patient, publishing, republishing, settled };

#define END (ROUNDS + 1)
#define EVERYONE 15
#define UNKNOWN 255

bool calm;

/* The witness's store, by round. A round is cleared once it has its summary. */
byte admitted, receipts[END], endorsed;
bool window_passed[END], closed[END];

/* How many certificates each honest validator has stored. */
byte chain[HONEST];

/* The server's store. */
byte opened, concluded, used[END], sealed, finalized;
bool another_anchor;  /* its next proposal is not the one that the witness has endorsed */

/* The server's memory. */
bool collecting, answered, failed;
byte replies, votes, confirmed, waiting;
byte holds[HONEST] = UNKNOWN;  /* how far it believes each validator to be */
mtype stage = idle;

bool done;  /* the server has stopped, and two honest validators hold every certificate */
bool framed, disputed;

byte c, v, first, claimed;
mtype fate, decision;

inline end_step() {
  c = 0; v = 0; first = 0; claimed = 0; fate = 0; decision = 0;
  COUNT_STEP
}

inline choose_fate(may_lose) {
  if
  :: fate = delivered
  :: may_lose -> if :: fate = request_lost :: fate = answer_lost fi
  fi
}
#define LOSSY (!calm && RARELY)

active proctype training() {
  do
  :: atomic {
      !collecting && concluded < ROUNDS -> choose_fate(LOSSY);
      d_step {
        /* After a restart it may have the admission already, and asks nobody. */
        collecting = opened > concluded || fate == delivered;
        admitted = (fate == request_lost -> admitted : concluded + 1);
        opened = (collecting -> concluded + 1 : opened);
        decision = (collecting -> admission : unreachable);
        printf("open %e -> %e\n", fate, decision);
        end_step()
      }
    }
  :: d_step {  /* with the replies that it has: it need not wait for any */
      collecting && (replies || RARELY) ->
      concluded++; used[concluded] = replies; replies = 0; collecting = false;
      printf("conclude -> uses %d\n", used[concluded]);
      end_step()
    }
  od
}

/* A client answers the latest opening, however late. Its reply may miss the server. */
active proctype clients() {
  do
  :: atomic {
      opened > sealed && (closed[opened] || RARELY) -> if :: c = 0 :: c = 1 fi;
      if :: fate = delivered :: !calm -> fate = answer_lost fi;
      d_step {
        if
        :: closed[opened] && !HAS(receipts[opened], c) -> decision = round_closed
        :: else ->
          decision = receipt; receipts[opened] = receipts[opened] | BIT(c);
          replies = replies | (collecting && fate == delivered) << c
        fi;
        printf("reply %d %e -> %e\n", c, fate, decision);
        end_step()
      }
    }
  od
}

active proctype clock() {
  do
  :: d_step {
      admitted > sealed && !window_passed[admitted] && RARELY ->
      for (c : sealed + 1 .. admitted) { window_passed[c] = true }
      printf("tick -> passed\n");
      end_step()
    }
  od
}

#include "settlement.pml"

active proctype faults() {
  do
  :: d_step {
      LOSSY && stage != settled -> printf("crash server -> restarted\n");
      collecting = false; replies = 0; votes = 0; confirmed = 0; waiting = 0;
      answered = false; failed = false; stage = idle;
      for (v : 0 .. HONEST - 1) { holds[v] = UNKNOWN }
#ifdef ANCHOR_NOT_STORED
      another_anchor = endorsed > finalized;
#endif
      end_step()
    }
  :: d_step {  /* they keep nothing in memory alone */
      LOSSY && stage != settled -> printf("crash others -> restarted\n"); end_step()
    }
  :: d_step { AT_LAST -> calm = true }; break
  od
}

/* Checked under weak fairness: a process that can always take a step does take one. */
ltl liveness { (<> calm) -> (<> done) }
ltl fairness { [] !framed }

/* Each of these must fail: its counterexample shows that the state is reached. */
ltl reach_done { [] !done }
ltl reach_backlog { [] !(sealed == END && finalized == 0) }
ltl reach_two_behind { [] !(finalized == 2 && chain[0] == 0 && calm) }
ltl reach_dispute { [] !disputed }
/* So must this: on a network that never calms, a run may never end. */
ltl liveness_unassumed { <> done }
