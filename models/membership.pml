/*
 * One change of membership: src/control/consensus.h and quorum.h, with the candidates of src/groups/succession.h.
 * scripts/check-protocol runs it.
 *
 * A ballot is a process that visits the members one at a time. Any visit may never happen, which stands for every
 * partition, one-way loss, stop and timeout, and for the leader's death. Ballots overlap freely. A member may die or
 * leave at any moment, and any ballot may or may not be certain of that. So may the newcomer.
 *
 * It checks safety, and not that a ballot ever succeeds. It takes for granted that whoever is certain of a death has
 * the dead member's last will, which the lifelines and the status page see to.
 */
#ifndef MEMBERS
#define MEMBERS 3
#endif
#ifndef BALLOTS
#define BALLOTS 3
#endif

#define ALL ((1 << MEMBERS) - 1)
#define HAS(set, m) (((set) >> (m)) & 1)
#define COUNT(set) (HAS(set, 0) + HAS(set, 1) + HAS(set, 2) + HAS(set, 3) + HAS(set, 4))
#define FIRST(set) ((set) & (~(set) + 1))
#define FOLLOWS(m) (HAS(alive, m) && promised[m] == ballot)

byte alive = ALL;
byte promised[MEMBERS];
byte accepted_in[MEMBERS];
byte accepted[MEMBERS];  /* A value is the number of the ballot that formed the candidate, or 0 for none. */
byte will[MEMBERS];
byte decided;

byte newcomers_candidate;
#ifdef NO_NEWCOMER
bool is_newcomer_alive = false;
#else
bool is_newcomer_alive = true;
#endif
byte newcomer_joined;

#ifdef STORE
byte tie_winner[32];  /* By the set of voters. */
#endif

/* A member that is dead forgets all but its will, which only saves states. */
active proctype Deaths() {
  byte m;
end:
  do
  :: atomic {
       alive != 0 -> select(m : 0 .. MEMBERS - 1);
       alive = alive & ~(1 << m);
       promised[m] = 0; accepted_in[m] = 0; accepted[m] = 0; m = 0
     }
  od
}

active proctype Newcomer() {
#ifdef NO_NEWCOMER  /* It has no vote, so the larger cases do without it. */
  false;
#endif
end:
  do
  :: atomic { newcomers_candidate != 0 -> newcomers_candidate = 0 }  /* It gives up, and applies again. */
  :: atomic { is_newcomer_alive = false; newcomers_candidate = 0; break }
  :: atomic { newcomers_candidate != 0 && newcomers_candidate == decided -> newcomer_joined = decided; break }
#ifdef NEWCOMER_IS_HASTY
  :: atomic { newcomers_candidate != 0 -> newcomer_joined = newcomers_candidate; break }
#endif
  od;
  assert(newcomer_joined == 0 || newcomer_joined == decided)
}

/* Every member of the roster in turn takes the step, or the ballot ends. */
#define SKIP_OUTSIDERS do :: m < MEMBERS && !HAS(roster, m) -> m++ :: else -> break od
#define EACH(step)                                                                          \
  do                                                                                        \
  :: atomic { m < MEMBERS && (!HAS(roster, m) || FOLLOWS(m)) ->                             \
              if :: HAS(roster, m) -> step :: else fi; m++; SKIP_OUTSIDERS; skip }          \
  :: atomic { m == MEMBERS -> m = 0; break }                                                \
  od

inline start_afresh() {
  accepted_in[m] = ballot; accepted[m] = 0
}

inline join_quorum() {
#ifndef NO_WILLS
  /* It may leave out those that it knows to be gone. */
  if
  :: will[m] = will[m] | (ALL & ~roster)
  :: will[m] = will[m] | (alive & ~roster)
  fi;
#endif
#ifdef FORGETS_TOO_SOON
  if
  :: value == 0 -> start_afresh()
  :: else
  fi;
#endif
  skip
}

active [BALLOTS] proctype Ballot() {
  byte ballot = _pid - 1;
  byte m, roster, absent, latest, value;

  /* The roll. In one ballot, a value comes after the lack of one. */
  do
  :: atomic {
       m < MEMBERS && HAS(alive, m) && promised[m] < ballot ->
       promised[m] = ballot; roster = roster | (1 << m);
#ifndef NEVER_RESUMES
       if
       :: accepted_in[m] > latest || (accepted_in[m] == latest && accepted[m] > value) ->
          latest = accepted_in[m]; value = accepted[m]
       :: else
       fi;
#endif
       m++
     }
  :: atomic { m < MEMBERS -> m++ }
  :: atomic { m == MEMBERS -> m = 0; latest = 0; break }
  od;

  /* The count. A dead member's will no longer changes, so it does not matter when the leader learns of it. */
  atomic {
    absent = ALL & ~roster;
    do
    :: m < MEMBERS && !HAS(alive, m) && (will[m] & roster) != roster -> absent = absent & ~(1 << m); m++
    :: m < MEMBERS -> m++
    :: m == MEMBERS -> m = 0; break
    od;
    if
    :: COUNT(roster) > COUNT(absent)
#ifdef STORE
    :: roster != 0 && COUNT(roster) == COUNT(absent) &&
       (tie_winner[roster | absent] == 0 || tie_winner[roster | absent] == roster) ->
       tie_winner[roster | absent] = roster
#else
    :: roster != 0 && COUNT(roster) == COUNT(absent) && FIRST(roster) < FIRST(absent)
#endif
    :: else -> roster = 0; value = 0; absent = 0; goto over
    fi;
    absent = 0
  };

  EACH(join_quorum());
  if
  :: value == 0 ->
     EACH(start_afresh());
     /* With the newcomer, or without as in shrink(). */
     atomic {
       if
       :: is_newcomer_alive && newcomer_joined == 0 && newcomers_candidate == 0 -> newcomers_candidate = ballot
       :: skip
       fi
     };
     value = ballot
  :: else
  fi;
  EACH(accepted_in[m] = ballot; accepted[m] = value);

  atomic {
    /* There is never a second successor, not even after all members of the first have died. */
    assert(decided == 0 || decided == value);
    decided = value;
    /* Those that have accepted it are disowned no longer. Here every member learns that at once. */
    for (m : 0 .. MEMBERS - 1) {
#ifdef REINSTATES_ALL
      will[m] = 0
#else
      will[m] = will[m] & ~roster
#endif
    };
    m = 0;
    roster = 0; value = 0
  };
over:
  skip
}
