- id: glm-doctor
  name: glm-doctor
  description: Say what in this project will fail with the libraries of the Python that is active.
  entry: glm-doctor check
  language: python
  pass_filenames: false # a project is read as a whole, because its files depend on each other
  files: \.(py|ipynb|sh|bash|slurm|sbatch|bat|cmd|json|ya?ml|txt)$
