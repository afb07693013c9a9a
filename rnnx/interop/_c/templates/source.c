${header}
${dialect}
${libraries}
${constants}

#ifdef INTERLEAVES /* but not in the matmuls, whose sums it would push out of the registers */
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

/* Reads the states `before`, and writes them `after`. */
NOINLINE int advance(const float *RESTRICT before, float *RESTRICT after, float *RESTRICT scratch, int turn,
                     ${parameters})
{
    (void)before; (void)after; (void)scratch; (void)turn; ${unused}
${step}
    return 0;
}

size_t ${name}_state_size(void) { return sizeof(${name}_state); }

void ${name}_reset(${name}_state *state)
{
    memset(state, 0, sizeof *state);${starts}
}

int ${name}_run(${name}_state *state, ${parameters}, size_t steps)
{
    const unsigned mode = start_flushing(steps != 1 || may_be_tiny(state->states[state->turn & 1], ${state_floats})${tiny_inputs});
    int failed = 0;
    for (size_t t = 0; t < steps && !failed; ++t) {
        const int turn = state->turn & 1;
        failed = advance(state->states[turn], state->states[!turn], state->scratch, turn, ${at_step});
        state->turn = failed ? turn : !turn;
    }
    stop_flushing(mode);
    return failed;
}

int ${name}_step(${name}_state *state, ${parameters})
{
    return ${name}_run(state, ${arguments}, 1);
}
