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
    verbs: [get, list, watch, create, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create, update, delete]
  # The key by which a job's pods know each other. It is deleted with the job.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # To tell whether an earlier job is alive or gone, and to follow this one.
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods, pods/log, services, events]
    verbs: [get, list, watch]
  # Optional: without it, a mistyped name shows only as pods that do not start.
  - apiGroups: [""]
    resources: [namespaces, serviceaccounts, secrets, persistentvolumeclaims]
    verbs: [get]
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
