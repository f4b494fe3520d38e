# Table 2 at a size for a CPU, with SmolVLM. Run coco-smolvlm.yaml first: its tuned values are used here.
format_version: 1
task: captioning
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  prompt: Write a short caption for this image.
  processor: {do_image_splitting: false}
data:
  language_model: {format: coco, path: coco/captions.json, images: coco/images}
  test:
    pascal50s: {format: pascal50s, path: pascal50s/pascal50S.mat, images: pascal50s/images, skip_missing_images: true, limit: 99}
beams: 20
batch_size: 8
generate: {max_new_tokens: 20}
methods:
  greedy: {kind: greedy}
  beam: {kind: beam}
  dbs_paper: {kind: dbs, options: {unique_sequences: false}, tune: {diversity_penalty: [0.4, 0.8, 1.6]}}  # Algorithm 1: no backfill
  dbs: {kind: dbs, tune: {diversity_penalty: [0.4, 0.8, 1.6]}}
  auto: {kind: dbs, options: {diversity: auto}}  # with B beams, like the other methods
  sibling: {kind: sibling, tune: {strength: [1.0, 3.0, 10.0]}}
  mmi: {kind: mmi, tune: {strength: [0.001, 0.003, 0.01]}}
  nucleus: {kind: nucleus, options: {top_p: 0.9}}
tuning: {from_run: runs/coco-smolvlm}
scoring: {metrics: [cider, scene_graph, bleu4, rouge_l], paper_table: 2}  # scene_graph: see docs/metrics.md
analyses:
  complexity: {scores: difficulty/VSD_dataset.csv, images: pascal50s/images}
