# The paper's Table 4 in full, with Marian English-French.
format_version: 1
task: translation
model:
  name: Helsinki-NLP/opus-mt-en-fr
data:
  validation:
    format: parallel
    source: newstest/newstest2012.en
    references: newstest/newstest2012.fr
    order: random
    limit: 1000
  language_model:  # the rest of newstest2012; a larger French corpus is better
    format: parallel
    source: newstest/newstest2012.en
    references: newstest/newstest2012.fr
    order: random
    skip: 1000
  test:
    newstest2013: {format: parallel, source: newstest/newstest2013.en, references: newstest/newstest2013.fr}
    newstest2014: {format: parallel, source: newstest/newstest2014.en, references: newstest/newstest2014.fr}
beams: 20
batch_size: 8
generate: {max_new_tokens: 256}
methods:
  greedy: {kind: greedy}
  beam: {kind: beam}
  dbs_paper: {kind: dbs, options: {unique_sequences: false}, tune: {diversity_penalty: [0.1, 0.2, 0.4, 0.8, 1.6]}}  # Algorithm 1: no backfill
  dbs: {kind: dbs, tune: {diversity_penalty: [0.1, 0.2, 0.4, 0.8, 1.6]}}
  dbs_ngram: {kind: dbs, options: {diversity: ngram, unique_sequences: false}, tune: {diversity_penalty: [0.1, 0.2, 0.4, 0.8, 1.6]}}
  dbs_cumulative: {kind: dbs, options: {diversity: cumulative, unique_sequences: false}, tune: {diversity_penalty: [0.1, 0.2, 0.4, 0.8, 1.6]}}
  dbs_embedding: {kind: dbs, options: {diversity: embedding, unique_sequences: false}, tune: {diversity_penalty: [0.1, 0.2, 0.4, 0.8, 1.6]}}
  sibling: {kind: sibling, tune: {strength: [0.1, 0.2, 0.4, 0.8, 1.6]}}
  mmi: {kind: mmi, tune: {strength: [0.01, 0.02, 0.05, 0.1, 0.2]}}
  divmbest: {kind: divmbest, options: {width: 20}, tune: {strength: [0.1, 0.2, 0.4, 0.8]}}
  nucleus: {kind: nucleus, tune: {top_p: [0.7, 0.9, 0.95]}}
scoring: {paper_table: 4}
analyses:
  curves:
    method: dbs_paper
    limit: 500
    diversity_penalty: [0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2]
    num_beam_groups: [1, 2, 4, 10, 20]
    num_beams: [5, 10, 20, 40]
    plain_beams: [60, 100]
    length_penalty: [0, 0.7, 1]
  errors: {}
