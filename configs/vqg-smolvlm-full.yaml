# The paper's Table 3 in full, with a prompted vision-language model.
format_version: 1
task: questions
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  prompt: Write one short question that a person might ask about this photo.
  processor: {do_image_splitting: false}
data:
  validation: {format: vqg, path: vqg/coco_val_all.csv, images: vqg/images, order: random, limit: 500}
  language_model: {format: vqg, path: vqg/coco_train_all.csv, images: vqg/images}
  test:
    vqg: {format: vqg, path: vqg/coco_test_all.csv, images: vqg/images, order: random}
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
scoring: {paper_table: 3}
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
  complexity: {scores: difficulty/VSD_dataset.csv, images: pascal50s/images}
  preference: {}
