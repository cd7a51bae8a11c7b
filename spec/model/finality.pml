/* Three honest validators against all others (VAL-1 to VAL-3).
 *
 * The server, the fourth validator and the network are Byzantine, and the witness endorses any
 * anchor. They send any proposal or certificate to any validator, in any order, any number of
 * times or never. They cannot forge an honest vote.
 */
#include "common.pml"

mtype = { vote, same_vote, lagging, final, known };

/* Round 1: anchors 1 and 2 start a chain, and 3 wrongly follows 1.
 * Round 2: anchors 4 and 5 follow 1, 6 and 7 follow 2, and 8 wrongly follows nothing.
 */
#define ANCHORS 8
#define ROUND(a) ((a) <= 3 -> 1 : 2)
#define PREVIOUS(a) ((a) <= 2 || (a) == 8 -> 0 : ((a) <= 5 -> 1 : 2))

typedef Validator {
  byte voted[ROUNDS + 1];  /* the anchor of its vote, by round */
  byte chain[ROUNDS + 1];  /* the anchor of its certificate, by round */
  byte finalized
};
Validator validator[HONEST];

byte voters[ANCHORS + 1];  /* the honest validators that ever signed a vote for each anchor */
byte heard[ANCHORS + 1];   /* those whose vote reached the server */

/* An anchor counts as final once a certificate could be made, whether or not anyone makes it. */
#define VOTERS(a) (voters[a] | BIT(BYZANTINE))
#define IS_FINAL(a) (SIZE(VOTERS(a)) >= QUORUM)

bool forked, unlinked;
byte equivocators;

byte v, a, b, shown, byzantine_votes;
bool endorsed;
mtype fate, decision;

#define ME validator[v]
#define LAGS (ROUND(a) > ME.finalized + 1)
#ifdef UNLINKED_ANCHOR
#define LINKED true
#else
#define LINKED (PREVIOUS(a) == ME.chain[ME.finalized])
#endif
#define CHOSEN (ME.chain[ROUND(a)] -> ME.chain[ROUND(a)] : ME.voted[ROUND(a)])

inline judge_proposal() {
  if
  :: LAGS -> decision = lagging
  :: else ->
    if
    :: !endorsed || (!ME.chain[ROUND(a)] && !LINKED) -> decision = mismatch  /* VAL-1 */
    :: else ->
      if
      :: CHOSEN && CHOSEN != a -> decision = equivocation                    /* VAL-2 */
      :: else ->
        decision = (ME.voted[ROUND(a)] -> same_vote : vote);
        b = (ME.voted[ROUND(a)] -> ME.voted[ROUND(a)] : a);
        ME.voted[ROUND(a)] = b;
        voters[b] = voters[b] | BIT(v);
        heard[b] = heard[b] | (fate == delivered -> BIT(v) : 0)
      fi
    fi
  fi
}

/* VAL-3. A d_step takes the first branch that applies. */
inline judge_certificate() {
  if
  :: LAGS -> decision = lagging
  :: ME.chain[ROUND(a)] == a -> decision = known
  :: !endorsed -> decision = mismatch
  :: byzantine_votes > 1 || SIZE(shown) + byzantine_votes < QUORUM -> decision = no_quorum
  :: ME.chain[ROUND(a)] -> decision = equivocation
  :: !LINKED -> decision = mismatch
  :: else -> decision = final; ME.chain[ROUND(a)] = a; ME.finalized++
  fi
}

/* Evaluates the properties. The auditor is given every vote that was ever signed (AUD-6). */
inline observe() {
  equivocators = 0;
  for (a : 1 .. ANCHORS) {
    for (b : 1 .. a - 1) {
      if
      :: ROUND(a) == ROUND(b) ->
        forked = forked || (IS_FINAL(a) && IS_FINAL(b));
        equivocators = equivocators | (VOTERS(a) & VOTERS(b))
      :: else
      fi
    }
    b = PREVIOUS(a);
    unlinked = unlinked || (IS_FINAL(a) && (ROUND(a) == 1 -> b != 0 : b == 0 || !IS_FINAL(b)))
  }
}

inline end_step() {
  v = 0; a = 0; b = 0; shown = 0; byzantine_votes = 0; endorsed = false; fate = 0; decision = 0;
  COUNT_STEP
}

inline choose_validator() {
  if :: v = 0 :: v = 1 :: v = 2 fi
}

inline choose_proposal() {
  if
  :: a = (ME.finalized -> 2 + 2 * ME.chain[1] : 1)  /* what a simulation needs to get on */
  :: if :: a = 1 :: a = 2 :: a = 3 :: a = 4 :: a = 5 :: a = 6 :: a = 7 :: a = 8 fi
  fi;
  if :: endorsed = true :: RARELY fi
}

inline choose_vote_of(voter) {
  if
  :: HAS(heard[a], voter) -> shown = shown | BIT(voter)
  :: !HAS(heard[a], voter) || RARELY
  fi
}

active proctype adversary() {
  do
  :: atomic {
      AT_FIRST -> choose_validator(); choose_proposal();
      if :: fate = delivered :: RARELY -> fate = answer_lost fi;
      d_step {
        judge_proposal();
        printf("propose %d %d %d %d %d -> %e %d\n",
               v, a, ROUND(a), PREVIOUS(a), endorsed, decision, b);
        if :: decision == vote -> observe() :: else fi;
        end_step()
      }
    }
  :: atomic {
      AT_FIRST -> choose_validator(); choose_proposal();
      choose_vote_of(0); choose_vote_of(1); choose_vote_of(2);
      if
      :: byzantine_votes = 1
      :: RARELY -> byzantine_votes = 2
      :: RARELY && shown
      fi;
      d_step {
        judge_certificate();
        printf("certify %d %d %d %d %d %d %d -> %e %d\n",
               v, a, ROUND(a), PREVIOUS(a), endorsed, shown, byzantine_votes,
               decision, ME.finalized);
        end_step()
      }
    }
  :: atomic {
      AT_FIRST && RARELY -> choose_validator();
      d_step {
        printf("crash validator-%d -> restarted\n", v);
#ifdef VOTE_NOT_STORED
        ME.voted[1] = 0; ME.voted[2] = 0;
#endif
        end_step()
      }
    }
  :: d_step { AT_LAST -> observe(); printf("audit -> equivocators %d\n", equivocators); end_step() };
    break
  od
}

ltl one_anchor { [] !forked }
ltl one_chain { [] !unlinked }
ltl fairness { [] ((equivocators & 7) == 0) }

/* Each of these must fail: its counterexample shows that the state is reached. */
ltl reach_all_final {
  [] !(validator[0].finalized == 2 && validator[1].finalized == 2 && validator[2].finalized == 2)
}
ltl reach_split_vote { [] !(voters[4] != 0 && voters[5] != 0) }
ltl reach_outvoted { [] !(validator[0].voted[1] == 1 && validator[0].chain[1] == 2) }
ltl reach_two_behind { [] !(validator[0].finalized == 0 && validator[1].finalized == 2) }
