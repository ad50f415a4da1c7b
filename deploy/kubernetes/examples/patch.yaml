# For `findling submit --patch`. These fields go to every pod.
metadata:
  labels: {team: vision}
nodeSelector: {pool: batch}
env:
  - {name: TZ, value: Europe/Berlin}

# And these only to the workers, which are the cheapest pods to lose.
worker:
  nodeSelector: {pool: spot}
  tolerations:
    - {key: spot, operator: Exists}
