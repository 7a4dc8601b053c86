/* Sharing work among threads. Every thread runs the same code, and draws tickets for its items.
 *
 * A fast core draws more tickets than a slow one, and the result is the same for any number.
 */
#include <sched.h>

enum { SPINS = 2000 }; /* before a waiting thread offers its core to others */

typedef struct {
    Team *team;
    Size ticket;   /* drawn and not yet used, or -1 */
    Size first;    /* the ticket of the current loop's first item */
    Size required; /* how many items must have finished before this thread starts one */
    int working;
} Worker;

static Worker join_team(Team *team) { return (Worker){team, -1, 0, 0, 0}; }

/* Finish the item in hand, and return another of a loop over `count` items, or -1 at its end. */
static Size claim(Worker *worker, Size count) {
    Team *team = worker->team;
    if (worker->working) __atomic_fetch_add(&team->finished, 1, __ATOMIC_RELEASE);
    if (worker->working || worker->ticket < 0)
        worker->ticket = __atomic_fetch_add(&team->claimed, 1, __ATOMIC_RELAXED);
    worker->working = worker->ticket < worker->first + count;
    if (!worker->working) {
        worker->first += count;
        return -1;
    }
    for (Size spin = 0; __atomic_load_n(&team->finished, __ATOMIC_ACQUIRE) < worker->required;)
        if (++spin > SPINS) sched_yield();
        else RELAX();
    return worker->ticket - worker->first;
}

/* Make all later items wait for all earlier ones. */
static void barrier(Worker *worker) { worker->required = worker->first; }

#define SHARED_LOOP(item, worker, count) for (Size item; (item = claim(worker, count)) >= 0;)
