# Table 1 at a size for a CPU, with SmolVLM. The 120 images of lowest id are held out for tuning.
format_version: 1
task: captioning
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  prompt: Write a short caption for this image.
  processor: {do_image_splitting: false}
data:
  validation: {format: coco, path: coco/captions.json, images: coco/images, order: id, limit: 80}
  language_model: {format: pascal50s, path: pascal50s/pascal50S.mat, images: pascal50s/images, limit: 200}
  test:
    coco: {format: coco, path: coco/captions.json, images: coco/images, order: id, skip: 120, limit: 160}
beams: 20
batch_size: 8
generate: {max_new_tokens: 20}
methods:  # DivMBest has a limit, since it runs B consecutive searches
  greedy: {kind: greedy}
  beam: {kind: beam}
  dbs_paper: {kind: dbs, options: {unique_sequences: false}, tune: {diversity_penalty: [0.4, 0.8, 1.6]}}  # Algorithm 1: no backfill
  dbs: {kind: dbs, tune: {diversity_penalty: [0.4, 0.8, 1.6]}}
  auto: {kind: dbs, options: {diversity: auto}}  # with B beams, like the other methods
  sibling: {kind: sibling, tune: {strength: [1.0, 3.0, 10.0]}}
  mmi: {kind: mmi, tune: {strength: [0.001, 0.003, 0.01]}}
  nucleus: {kind: nucleus, options: {top_p: 0.9}}
  dbs_ngram: {kind: dbs, options: {diversity: ngram, unique_sequences: false}, tune: {diversity_penalty: [0.2, 0.4, 0.8]}}
  dbs_cumulative: {kind: dbs, options: {diversity: cumulative, unique_sequences: false}, tune: {diversity_penalty: [0.4, 0.8, 1.6]}}
  dbs_embedding: {kind: dbs, options: {diversity: embedding, unique_sequences: false}, tune: {diversity_penalty: [0.4, 0.8, 1.6]}}
  divmbest: {kind: divmbest, options: {width: 2, strength: 0.4}, limit: 24}
scoring: {metrics: [cider, scene_graph, bleu4, rouge_l], paper_table: 1}  # scene_graph: see docs/metrics.md
analyses:
  curves:
    method: dbs_paper
    limit: 48
    diversity_penalty: [0, 0.1, 0.2, 0.4, 0.8, 1.6]
    num_beam_groups: [1, 2, 5, 20]
    num_beams: [5, 10, 20, 40]
    plain_beams: [60, 100]
  errors: {limit: 48}
  complexity: {scores: difficulty/VSD_dataset.csv, images: pascal50s/images}
  preference: {}
