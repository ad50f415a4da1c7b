# A namespace that admits only non-root, unprivileged pods, and the identities of its jobs.
apiVersion: v1
kind: Namespace
metadata:
  name: findling
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Needs no Kubernetes permissions. Bind a cloud role to it to reach storage without a Secret.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: findling
  namespace: findling
automountServiceAccountToken: false
---
# The identity of each job's keeper, which replaces a lost runner. It can neither read a Secret
# nor create a pod: it clears the job's pods away, and has the operator make them again.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: findling-keeper
  namespace: findling
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: findling-keeper
  namespace: findling
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    verbs: [get]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs/status]
    verbs: [patch]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups]
    verbs: [get, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, delete]
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [get, delete]
  # The key of a job that was applied with kubectl.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: findling-keeper
  namespace: findling
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: findling-keeper
subjects:
  - kind: ServiceAccount
    name: findling-keeper
    namespace: findling
