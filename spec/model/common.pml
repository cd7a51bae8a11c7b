/* What the three models share. spec/model.md explains them.
 *
 * Each step prints "name arguments -> decision". The tests put the same steps to the reference.
 * A step clears its scratch variables, so that they do not multiply the states.
 */

/* What becomes of a request. */
mtype = { delivered, request_lost, answer_lost };

/* Reasons for a refusal, as in records.cddl. */
mtype = {
  unknown_round, wrong_opening, clock_skew, replayed, equivocation, round_closed, too_early,
  out_of_order, mismatch, no_quorum
};

/* A set of parties is a bit mask. */
#define BIT(i) (1 << (i))
#define HAS(set, i) (((set) >> (i)) & 1)
#define SIZE(set) (HAS(set, 0) + HAS(set, 1) + HAS(set, 2) + HAS(set, 3))

#define ROUNDS 2
#define CLIENTS 2

/* Validators 0 to 2 are honest. */
#define HONEST 3
#define BYZANTINE 3

#ifdef QUORUM_OF_2
#define QUORUM 2
#else
#define QUORUM 3
#endif

/* A random walk seldom gets far if every second step is a fault. So a simulation, which defines
 * STEPS, allows some choices only now and then. That removes behaviour and adds none.
 * A search allows them always.
 */
#ifdef STEPS
int steps;
#define COUNT_STEP steps++
#define RARELY (steps % 4 == 3)
#define AT_FIRST (steps < STEPS)
#define AT_LAST (steps >= STEPS)
#else
#define COUNT_STEP skip
#define RARELY true
#define AT_FIRST true
#define AT_LAST true
#endif
