# A short form of Table 4 for a CPU, with a second model: flan-t5-small.
format_version: 1
task: translation
model:
  name: google/flan-t5-small
  prompt: "translate English to French: "
data:
  validation:
    format: parallel
    source: newstest/newstest2012.en
    references: newstest/newstest2012.fr
    order: random
    limit: 200
  test:
    newstest2013:
      format: parallel
      source: newstest/newstest2013.en
      references: newstest/newstest2013.fr
      order: random
      limit: 160
beams: 20
batch_size: 8
generate: {max_new_tokens: 120}
methods:
  beam: {kind: beam}
  dbs: {kind: dbs, tune: {diversity_penalty: [0.1, 0.3, 0.8]}}
  auto: {kind: dbs, options: {diversity: auto}}  # with B beams, like the other methods
