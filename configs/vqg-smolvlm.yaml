# Table 3 at a size for a CPU, with SmolVLM.
format_version: 1
task: questions
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  prompt: Write one short question that a person might ask about this photo.
  processor: {do_image_splitting: false}
data:
  validation: {format: vqg, path: vqg/coco_val_all.csv, images: vqg/images, skip_missing_images: true, limit: 60}
  language_model: {format: vqg, path: vqg/coco_train_all.csv, images: vqg/images}
  test:
    vqg: {format: vqg, path: vqg/coco_test_all.csv, images: vqg/images, skip_missing_images: true, limit: 120}
beams: 20
batch_size: 8
generate: {max_new_tokens: 20}
methods:
  greedy: {kind: greedy}
  beam: {kind: beam}
  dbs_paper: {kind: dbs, options: {unique_sequences: false}, tune: {diversity_penalty: [0.2, 0.4, 0.8]}}  # Algorithm 1: no backfill
  dbs: {kind: dbs, tune: {diversity_penalty: [0.2, 0.4, 0.8]}}
  auto: {kind: dbs, options: {diversity: auto}}  # with B beams, like the other methods
  sibling: {kind: sibling, tune: {strength: [0.3, 1.0, 3.0]}}
  mmi: {kind: mmi, tune: {strength: [0.01, 0.03, 0.1]}}
  nucleus: {kind: nucleus, options: {top_p: 0.9}}
scoring: {metrics: [cider, scene_graph, bleu4, rouge_l], paper_table: 3}  # scene_graph: see docs/metrics.md
analyses:
  complexity: {scores: difficulty/VSD_dataset.csv, images: pascal50s/images}
