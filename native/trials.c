#include "trials.h"

#define JOBS   64   // that each thread remembers
#define TRIES  2    // in a row, since the first finds the caches as another way left them
#define REPEAT 200  // runs, after which all ways are tried again

struct trial {
    uint64_t job;
    int      runs;
    int64_t  least[GGML_ND_WAYS];
};

static _Thread_local struct trial trials[JOBS];

int ggml_nd_next_way(uint64_t job, int usual) {
    struct trial * t = &trials[job % JOBS];
    if (t->job != job || t->runs == REPEAT) {
        *t = (struct trial) { .job = job };
    }
    // The usual way has one more run, as a job's first often has to fetch its pages.
    const int round = (t->runs - 1)/TRIES;
    if (round < GGML_ND_WAYS) {
        return (usual + round) % GGML_ND_WAYS;
    }
    int best = usual;
    for (int way = 0; way < GGML_ND_WAYS; way++) {
        best = 1.05*(double) t->least[way] < (double) t->least[best] ? way : best;
    }
    return best;
}

void ggml_nd_note_time(uint64_t job, int way, int64_t nanoseconds) {
    struct trial * t = &trials[job % JOBS];
    if (t->runs++ <= TRIES*GGML_ND_WAYS && (t->least[way] == 0 || nanoseconds < t->least[way])) {
        t->least[way] = nanoseconds;
    }
}
