format_version: 1
task: translation
model:
  name: tiny-marian
  prompt: ''
  processor: {}
data:
  root: /data
  validation:
    skip_missing_images: false
    order: file
    seed: 0
    skip: 0
    format: inline
    rows:
    - - the man rides
      - a woman holds a bike
  test:
    news:
      skip_missing_images: false
      order: file
      seed: 0
      skip: 0
      format: inline
      rows:
      - - a dog runs
        - a woman holds an umbrella
      - - two cats é
        - this small photo
  language_model:
    skip_missing_images: false
    order: file
    seed: 0
    skip: 0
    format: inline
    rows:
    - - '-'
      - a dog runs on the grass
  drop_shared: false
beams: 2
generate:
  max_new_tokens: 4
batch_size: 8
seed: 0
methods:
  greedy:
    kind: greedy
    options: {}
    tune: {}
  beam:
    kind: beam
    options: {}
    tune: {}
  dbs:
    kind: dbs
    options: {}
    tune:
      diversity_penalty:
      - 0
      - 2
  sibling:
    kind: sibling
    options: {}
    tune: {}
  mmi:
    kind: mmi
    options: {}
    tune: {}
  divmbest:
    kind: divmbest
    options: {}
    tune: {}
    limit: 1
  nucleus:
    kind: nucleus
    options: {}
    tune: {}
tuning:
  metric: chrf
  widen: 4
scoring:
  metrics:
  - chrf
  ks:
  - 5
  - 10
  language: ''
  resamples: 10
  pool: false
analyses:
  curves:
    method: dbs
    diversity_penalty: []
    num_beam_groups: []
    num_beams:
    - 3
    plain_beams: []
    length_penalty: []
  errors:
    references: 5
  preference:
    method: dbs
    limit: 50
    candidates: 5
