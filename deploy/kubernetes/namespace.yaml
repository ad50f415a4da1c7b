# A namespace that admits only non-root, unprivileged pods, and the identity that jobs run as.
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
