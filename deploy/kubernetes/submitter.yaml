# What `findling submit` needs, granted to the group findling-submitters.
#
# Whoever may create a DaskJob can run any pod in the namespace, and through it read any Secret
# there. Keep the namespace for findling alone.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: findling-submitter
  namespace: findling
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create, patch, delete]
  # The job's keeper.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, create, delete]
  # The job's key, and a dry run of each of its pods.
  - apiGroups: [""]
    resources: [secrets, pods]
    verbs: [get, create]
  # To tell whether an earlier job is alive or gone, and to resize it.
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups]
    verbs: [get, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, delete]
  # To follow a job, and to name what it lacks.
  - apiGroups: [""]
    resources: [pods, pods/log, services, events, serviceaccounts, persistentvolumeclaims]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: findling-submitter
  namespace: findling
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: findling-submitter
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: findling-submitters
