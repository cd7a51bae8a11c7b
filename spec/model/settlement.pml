/* The server in progress.pml works off its backlog, one call at a time, and starts over whenever
 * it fails. Each of these inlines takes it as far as its next call.
 */

inline give_up() {
  stage = idle; failed = false; printf(" failed")
}

#ifdef CERTIFICATE_UNCONFIRMED
#define UNPUBLISHED false
#else
#define UNPUBLISHED (finalized && SIZE(confirmed) < QUORUM)
#endif

inline finish() {
  if
  :: failed || UNPUBLISHED -> give_up()
  :: sealed == END ->
    stage = settled; printf(" settled");
    done = (chain[0] == END) + (chain[1] == END) + (chain[2] == END) >= 2
  :: else -> stage = idle; printf(" paused")
  fi
}

inline publish(next) {
  if
  :: finalized && confirmed != EVERYONE -> stage = next; waiting = EVERYONE & ~confirmed
  :: else -> finish()
  fi
}

inline anchor() {
  if
  :: finalized < sealed -> stage = endorsing
  :: else -> publish(publishing)
  fi
}

inline seal() {
  if
  :: sealed < concluded -> stage = closing
  :: else -> sealed = (sealed == ROUNDS -> END : sealed); anchor()
  fi
}

inline canvass(next) {
  stage = next; waiting = EVERYONE & ~votes
}

inline after_canvass() {
  if
  :: stage == publishing && answered -> publish(republishing)
  :: stage == publishing || stage == republishing -> finish()
  :: SIZE(votes) >= QUORUM -> finalized++; votes = 0; confirmed = 0; anchor()
#ifndef NO_SECOND_CANVASS
  :: stage == hasty -> canvass(patient)
#endif
  :: else -> failed = true; publish(publishing)
  fi;
  answered = false
}

#define NEXT (sealed + 1)

/* SRV-8: each receipt of the manifest gets a disposition. The auditor's view of it follows. */
inline summarise() {
#ifdef SUMMARY_OF_REPLIES
  c = used[NEXT];
#else
  c = receipts[NEXT];
#endif
  printf(" lists %d unreceived %d", c, c & ~used[NEXT]);
  framed = framed || c != receipts[NEXT];  /* AUD-16, AUD-17 */
  disputed = (c & ~used[NEXT]) != 0;       /* AUD-30 */
  receipts[NEXT] = 0; used[NEXT] = 0; window_passed[NEXT] = false; closed[NEXT] = false;
  sealed++
}

/* WIT-8 */
inline close() {
  if
  :: fate == request_lost -> decision = silence
  :: closed[NEXT] || window_passed[NEXT] || SIZE(receipts[NEXT]) == CLIENTS ->
    decision = manifest; closed[NEXT] = true
  :: else -> decision = too_early
  fi;
  printf("close %e -> round %d %e", fate, NEXT, decision);
  if
  :: fate != delivered -> give_up()
  :: decision == too_early -> anchor()
  :: else -> summarise(); seal()
  fi
}

/* WIT-10 */
inline endorse() {
  if
  :: fate == request_lost -> decision = silence
  :: another_anchor -> decision = equivocation; framed = true  /* AUD-6 */
  :: else -> decision = endorsement; endorsed = finalized + 1
  fi;
  printf("endorse %e -> round %d %e", fate, finalized + 1, decision);
  if
  :: fate == delivered && decision == endorsement -> canvass(hasty)
  :: else -> failed = true; publish(publishing)
  fi
}

#define PROPOSING (stage == hasty || stage == patient)
#define PURPOSE (PROPOSING -> stage : publishing)

/* It is sent the certificates after `first`, and perhaps the proposal (VAL-1, VAL-3). */
inline ask_honest() {
  first = (holds[v] != UNKNOWN -> holds[v] : (finalized -> finalized - 1 : 0));
  holds[v] = finalized;
  if
  :: fate == request_lost -> decision = silence
  :: else ->
    chain[v] = (chain[v] >= first -> finalized : chain[v]);
    claimed = chain[v];
    decision = (PROPOSING && chain[v] == finalized -> vote : no_vote)
  fi;
#ifndef NO_CATCH_UP
  holds[v] = (fate == delivered -> claimed : holds[v]);
#endif
  printf("canvass %d %e -> %e certificates %d %e %d",
         v, fate, PURPOSE, finalized - first, decision, claimed)
}

inline read_ballot() {
  if
  :: fate == delivered ->
    answered = true;
    votes = votes | (decision == vote && PROPOSING) << v;
    confirmed = (claimed >= finalized -> confirmed | BIT(v) : confirmed & ~BIT(v))
  :: else
  fi;
  answered = answered && stage == publishing;
  waiting = waiting & ~BIT(v);
  if :: !waiting -> after_canvass() :: else fi
}

inline end_call() {
  printf("\n"); end_step()
}

active proctype settlement() {
  do
  :: d_step {
      stage == idle -> disputed = false; printf("advance -> started"); seal(); end_call()
    }
  :: atomic { stage == closing -> choose_fate(!calm); d_step { close(); end_call() } }
  :: atomic { stage == endorsing -> choose_fate(LOSSY); d_step { endorse(); end_call() } }
  :: atomic {
      /* A hasty canvass does not wait for the slowest, so it may miss anyone even when calm. */
      waiting & 7 -> choose_fate(LOSSY || stage == hasty);
      d_step {
        v = (waiting & 1 -> 0 : (waiting & 2 -> 1 : 2));
        ask_honest(); read_ballot(); end_call()
      }
    }
  :: atomic {
      waiting == BIT(BYZANTINE) ->
      if
      :: fate = request_lost; decision = silence
      :: fate = delivered;
        if :: claimed = 0 :: claimed = END fi;
        if
        :: decision = no_vote
        :: PROPOSING -> if :: decision = vote :: decision = stray_vote fi
        fi
      fi;
      d_step {
        v = BYZANTINE;
        printf("byzantine %e %d -> %e", decision, claimed, PURPOSE);
        read_ballot(); end_call()
      }
    }
  :: stage == settled -> break
  od;
  printf("audit -> proven %d\n", framed)
}
