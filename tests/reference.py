"""Diverse Beam Search as specified, unoptimized and over the full vocabulary. It shares no code with dbs_hf."""

import math


def compute_hamming_penalty(candidate, picks):
    return sum(pick[-1] == candidate[-1] for pick in picks)


def build_ngram_penalty(n):
    def penalty(candidate, picks):
        if len(candidate) < n:
            return 0
        return sum(pick[i : i + n] == candidate[-n:] for pick in picks for i in range(len(pick) - n + 1))

    return penalty


def compute_auto_penalty(candidate, picks):
    penalty = math.log(1 + build_ngram_penalty(min(len(candidate), 3))(candidate, picks))
    return penalty if len(picks) < 20 else 0.35 * penalty + 1.1 * any(candidate[-1] in pick for pick in picks)


def build_cumulative_penalty(gamma):
    def penalty(candidate, picks):
        matches = [pick for pick in picks if pick[-1] == candidate[-1]]
        return sum(math.exp(-sum(a != b for a, b in zip(pick, candidate, strict=True)) / gamma) for pick in matches)

    return penalty


def build_embedding_penalty(vectors):
    def compute_cosine(a, b):
        return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)

    return lambda candidate, picks: sum(
        max(0, compute_cosine(vectors[candidate[-1]], vectors[pick[-1]])) for pick in picks
    )


def search_groups(
    get_log_probs,
    group_sizes,
    is_finished,
    max_new_tokens,
    penalty=compute_hamming_penalty,
    strength=0.5,
    length_penalty=1.0,
    early_stopping=False,
    steps=None,
):
    """Return each group's hypotheses as {tokens: length-normalised log-probability}.

    `get_log_probs(tokens)` gives the log-probabilities of the next token, and `is_finished(tokens)` whether it ends.
    `steps`, if it is a list, receives the per-step records for `search_backfill`.
    """
    beams = [[(0.0, 0.0, ())] for _ in group_sizes]  # (search score, model score, tokens)
    finished = [[] for _ in group_sizes]

    def get_best_hypotheses(entries, group_size):
        return sorted(entries, key=lambda entry: -entry[0] / len(entry[2]) ** length_penalty)[:group_size]

    for length in range(1, max_new_tokens + 1):
        picks, inserted, before = (
            [],
            [list(entries_of_group) for entries_of_group in finished],
            [beam for entries_of_group in beams for beam in entries_of_group],
        )
        for group, group_size in enumerate(group_sizes):
            candidates = [
                (search + value - strength * penalty((*tokens, token), picks), model + value, (*tokens, token))
                for search, model, tokens in beams[group]
                for token, value in enumerate(get_log_probs(tokens))
                if value > -math.inf
            ]
            candidates.sort(reverse=True)
            newly_finished = [e for e in candidates[:group_size] if is_finished(e[2])]
            inserted[group] += newly_finished
            finished[group] = get_best_hypotheses(finished[group] + newly_finished, group_size)
            beams[group] = [e for e in candidates if not is_finished(e[2])][:group_size]
            picks += [tokens for _, _, tokens in beams[group]]
            if candidates and len(finished[group]) == group_size:
                worst, _, tokens = finished[group][-1]
                best_length = max_new_tokens if early_stopping == "never" and length_penalty > 0 else length
                is_done = worst / len(tokens) ** length_penalty >= candidates[0][0] / best_length**length_penalty
                if early_stopping is True or is_done:
                    beams[group] = []
        if length == max_new_tokens:
            for group, group_size in enumerate(group_sizes):
                inserted[group] += beams[group]
                finished[group], beams[group] = get_best_hypotheses(finished[group] + beams[group], group_size), []
        if steps is not None:
            evicted = [[e for e in entries if e not in kept] for entries, kept in zip(inserted, finished, strict=True)]
            parts = [before], beams, finished, evicted
            steps.append(
                [
                    {tokens: model for entries_of_group in part for _, model, tokens in entries_of_group}
                    for part in parts
                ]
            )
    return [
        {tokens: model / len(tokens) ** length_penalty for _, model, tokens in entries_of_group}
        for entries_of_group in finished
    ]


def search_backfill(get_log_probs, steps, eos_token_ids, is_finished, size, key, length_penalty=1.0):
    """Return the sequences that backfill an n-best list of `size` hypotheses whose `key`s must differ, best first.

    Each of `steps` holds, as {tokens: model score}: the groups' beams before and after it, their finished hypotheses
    after it, and the hypotheses that they evicted.
    """
    backfill_beams, stored, length_cap = {}, {}, math.inf

    def get_ranking_score(score, tokens):
        return min(score / length**length_penalty for length in (len(tokens), min(len(tokens), length_cap)))

    def store_hypothesis(score, tokens):
        stored[key(tokens)] = max((get_ranking_score(score, tokens), tokens), stored.get(key(tokens), (-math.inf,)))

    def get_ranked_hypotheses():
        return sorted((entry for name, entry in stored.items() if name not in group_keys), reverse=True)

    for length, (before, after, lists, evicted) in enumerate(steps, 1):
        length_cap = min(length_cap, length) if lists else length_cap
        group_keys = {key(tokens) for tokens in lists}
        for tokens, score in evicted.items():
            store_hypothesis(score, tokens)
        free_slot_count = size - len(after) - len(group_keys)
        candidates = [
            (score + value, (*prefix, token))
            for prefix, score in (before | backfill_beams).items()
            for token, value in enumerate(get_log_probs(prefix))
            if value > -math.inf and free_slot_count > 0
        ]
        candidates.sort(reverse=True)
        for score, tokens in candidates[: min(2 * size, 40)]:
            if tokens[-1] in eos_token_ids:
                store_hypothesis(score, tokens)
        backfill_beams = {}
        for score, tokens in candidates:
            if (
                len(backfill_beams)
                + sum(other >= get_ranking_score(score, tokens) for other, _ in get_ranked_hypotheses())
                >= free_slot_count
            ):
                break
            if tokens in after:
                continue
            if is_finished(tokens) or length == len(steps):
                store_hypothesis(score, tokens)
            else:
                backfill_beams[tokens] = score
    return [tokens for _, tokens in get_ranked_hypotheses()]
