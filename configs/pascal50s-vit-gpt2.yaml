# The paper's Table 2 in full, with ViT-GPT2: 200 random PASCAL-50S images to tune on, and 800 to test.
format_version: 1
task: captioning
model:
  name: nlpconnect/vit-gpt2-image-captioning
data:
  validation: {format: pascal50s, path: pascal50s/pascal50S.mat, images: pascal50s/images, order: random, limit: 200}
  language_model: {format: karpathy, path: coco/dataset_coco.json, images: coco, split: train, limit: 20000}
  test:
    pascal50s: {format: pascal50s, path: pascal50s/pascal50S.mat, images: pascal50s/images, order: random, skip: 200}
beams: 20
batch_size: 8
generate: {max_new_tokens: 30}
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
scoring: {paper_table: 2}
analyses:
  errors: {}
  complexity: {scores: difficulty/VSD_dataset.csv, images: pascal50s/images}
  preference: {}
