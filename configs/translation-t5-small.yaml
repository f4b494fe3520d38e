# Table 4 at a size for a CPU, with t5-small.
format_version: 1
task: translation
model:
  name: google-t5/t5-small
  prompt: "translate English to French: "
data:
  validation:
    format: parallel
    source: newstest/newstest2012.en
    references: newstest/newstest2012.fr
    order: random
    limit: 120
  language_model:
    format: parallel
    source: newstest/newstest2012.en
    references: newstest/newstest2012.fr
    order: random
    skip: 1000
  test:
    newstest2013:
      format: parallel
      source: newstest/newstest2013.en
      references: newstest/newstest2013.fr
      order: random
      limit: 200
    newstest2014:
      format: parallel
      source: newstest/newstest2014.en
      references: newstest/newstest2014.fr
      order: random
      limit: 200
beams: 20
batch_size: 8
generate: {max_new_tokens: 160}
methods:  # DivMBest has a limit, since it runs B consecutive searches
  greedy: {kind: greedy}
  beam: {kind: beam}
  beam_normalised: {kind: beam, options: {length_penalty: 1}}
  dbs_paper: {kind: dbs, options: {unique_sequences: false}, tune: {diversity_penalty: [0.4, 0.8, 1.6]}}  # Algorithm 1: no backfill
  dbs: {kind: dbs, tune: {diversity_penalty: [0.1, 0.2, 0.4]}}
  auto: {kind: dbs, options: {diversity: auto}}  # with B beams, like the other methods
  sibling: {kind: sibling, tune: {strength: [0.1, 0.3, 1.0]}}
  mmi: {kind: mmi, tune: {strength: [0.003, 0.01, 0.03]}}
  nucleus: {kind: nucleus, options: {top_p: 0.9}}
  dbs_ngram: {kind: dbs, options: {diversity: ngram, unique_sequences: false}, tune: {diversity_penalty: [0.1, 0.2, 0.4]}}
  dbs_cumulative: {kind: dbs, options: {diversity: cumulative, unique_sequences: false}, tune: {diversity_penalty: [0.1, 0.2, 0.4]}}
  dbs_embedding: {kind: dbs, options: {diversity: embedding, unique_sequences: false}, tune: {diversity_penalty: [0.2, 0.4, 0.8]}}
  divmbest: {kind: divmbest, options: {width: 2, strength: 0.1}, limit: 32}
scoring: {pool: true, paper_table: 4}
analyses:
  curves:
    method: dbs_paper
    limit: 80
    diversity_penalty: [0, 0.1, 0.2, 0.4, 0.8, 1.6]
    num_beam_groups: [1, 2, 5, 20]
    num_beams: [5, 10, 20, 40]
    plain_beams: [60, 100]
    length_penalty: [0, 1]
  errors: {}
