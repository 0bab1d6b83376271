# An image that was built from docker/Dockerfile, with its tag. Required.
image: ""
imagePullSecrets: []

# At most ADFLOW_PARTITIONS of them get work.
workers: 2

# Any of adflow's settings that is no secret. ADFLOW_KAFKA is required.
settings: {}

# A Secret that you have made. Each of its keys becomes a file in /secrets, so it can also hold certificates.
secret:
  name: adflow
  # The keys that are settings, such as ADFLOW_MYSQL_URL. ADFLOW_API_TOKEN is always one, and need not be listed.
  settings: []

# Each worker's own volume. With no class, the cluster's default is used.
storage:
  size: 20Gi
  className: ""

resources:
  requests: { cpu: "1", memory: 1Gi }

# For the files that settings name, such as ADFLOW_AREAS and ADFLOW_RESOURCE_DIR.
volumes: []
volumeMounts: []

# The arguments of one adflow command to run as a Job, such as [repartition, 8]. For `helm template` only.
job: []

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
