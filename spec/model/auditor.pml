/* The audit of one round in accounting.pml, from the witness's and validators' files.
 * A finding is printed as code:party, with :client if it concerns an update.
 */

/* Of what the commitments left behind, the auditor needs only this. */
inline keep_evidence() {
  for (r : 1 .. ROUNDS) {
    R.age = 0; R.update = 0; R.deleted = false; R.has_receipt = false;
    for (c : 0 .. CLIENTS - 1) {
      R.witnessed[c] = R.witnessed[c] != 0;
      R.updates[c] = SIZE(R.updates[c]) > 1
    }
  }
}

#define SAYS proposal[p].says[c]

inline read_summaries() {
  for (p : 0 .. proposals - 1) {
    unlinked = unlinked || !proposal[p].linked;
    for (c : 0 .. CLIENTS - 1) {
#ifndef OMISSION_UNCHECKED
      omitted = omitted | (SAYS == absent && HAS(R.listed, c)) << c;
#endif
      invented = invented | (SAYS != absent && !HAS(R.listed, c)) << c;
      disputed = disputed | (SAYS == not_received) << c;
      uses = uses | (SAYS == used && HAS(R.listed, c)) << c
    }
  }
}

#define REPORT(found, text) if :: found -> printf(text) :: else fi
#define REPORT_CLIENT(found, text) if :: found -> printf(text, c) :: else fi

#define EQUIVOCATES (R.updates[c] != 0)
#define UNLISTED (R.closed && R.witnessed[c] && !HAS(R.listed, c))
#define UNANCHORED (R.admitted && !chosen)
#define IS_USED (chosen && proposal[chosen - 1].says[c] == used)

inline audit() {
  read_summaries();
  printf("audit %d ->", r);
  REPORT(R.conflict, " equivocation:server");                                /* AUD-6 */
  REPORT(clock_disputed, " clock_disputed:server");                          /* AUD-31 */
  REPORT(unlinked && anchor_before, " anchor_contradicts:server");           /* AUD-23 */
  REPORT(UNANCHORED, " anchor_missing");                                     /* AUD-26 */
  for (c : 0 .. CLIENTS - 1) {
    REPORT_CLIENT(EQUIVOCATES, " equivocation:client-%d");                   /* AUD-6 */
    REPORT_CLIENT(UNLISTED, " receipt_unlisted:witness:client-%d");          /* AUD-11 */
    REPORT_CLIENT(HAS(omitted, c), " receipt_omitted:server:client-%d");     /* AUD-16 */
    REPORT_CLIENT(HAS(invented, c), " receipt_invented:server:client-%d");   /* AUD-17 */
    REPORT_CLIENT(HAS(disputed, c), " update_disputed:server:client-%d");    /* AUD-30 */

    /* Not any finding will do: it must name this update, or say that its round has no anchor. */
    unaccounted = unaccounted || (HAS(R.receipts, c)
      && !(IS_USED || UNANCHORED || UNLISTED || HAS(omitted | disputed, c)));
    framed = framed || UNLISTED || (c == 0 && EQUIVOCATES);

    client_proven = EQUIVOCATES;
    clean = clean && IS_USED && HAS(R.listed, c) && !EQUIVOCATES
  }
  printf("\n");
  omission_proven = omitted != 0;
  clean = clean && !R.conflict && !clock_disputed
}

/* As in the auditor, little is carried from one round to the next. */
inline next_round() {
  clock_disputed = (uses & overtaken) != 0;
  anchor_before = proposals > 0; endorsed_before = chosen > 0;
  for (p : 0 .. 1) { proposal[p].says[0] = 0; proposal[p].says[1] = 0; proposal[p].linked = false }
  for (c : 0 .. CLIENTS - 1) { R.witnessed[c] = 0; R.updates[c] = 0 }
  R.admitted = false; R.closed = false; R.conflict = false; R.listed = 0; R.receipts = 0;
  overtaken = 0; proposals = 0; chosen = 0;
  omitted = 0; invented = 0; disputed = 0; uses = 0; unlinked = false;
  finished = r == ROUNDS;
  r++
}
