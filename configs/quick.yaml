# The whole pipeline in under a minute, with no data to download. The sentences and their translations are
# model-written, and far too few to rank the methods.
format_version: 1
task: translation
model:
  name: google-t5/t5-small
  prompt: "translate English to French: "
data:
  validation:
    format: inline
    rows:
      - [The shop closes early today., Le magasin ferme tôt aujourd'hui.]
      - [We missed the last train., Nous avons raté le dernier train.]
      - [She bought a new coat., Elle s'est acheté un manteau neuf.]
      - [It is hard to find a job here., Il est difficile de trouver du travail ici.]
  language_model:
    format: inline
    rows:
      - [The house is large., La maison est grande.]
      - [He is reading a book., Il lit un livre.]
      - [We live in the city., Nous habitons en ville.]
      - [The children are in the garden., Les enfants sont dans le jardin.]
  test:
    sample:
      format: inline
      rows:
        - [The meeting was put off until Monday., La réunion a été reportée à lundi.]
        - [I would like a cup of coffee., Je voudrais une tasse de café.]
        - [Prices rose sharply last year., Les prix ont fortement augmenté l'an dernier.]
        - [Nobody knows why he left., Personne ne sait pourquoi il est parti.]
        - [The road is closed because of the snow., La route est fermée à cause de la neige.]
        - [They are looking for a bigger flat., Ils cherchent un appartement plus grand.]
        - [This film is worth seeing., Ce film vaut la peine d'être vu.]
        - [The doctor told her to rest., Le médecin lui a dit de se reposer.]
beams: 6
generate: {max_new_tokens: 32}
methods:
  greedy: {kind: greedy}
  beam: {kind: beam}
  dbs_paper: {kind: dbs, options: {unique_sequences: false}}
  dbs: {kind: dbs, tune: {diversity_penalty: [0.2, 0.8]}}
  sibling: {kind: sibling}
  mmi: {kind: mmi}
  divmbest: {kind: divmbest, options: {width: 2}}
  nucleus: {kind: nucleus}
tuning: {widen: 1}
scoring: {ks: [3]}
analyses:
  curves: {diversity_penalty: [0.2, 0.8], num_beams: [3, 6]}
  errors: {}
  preference: {}
