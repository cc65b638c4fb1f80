# All that stacktap needs from the Kubernetes API. RBAC cannot narrow it to one node's pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stacktap
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stacktap
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stacktap
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: stacktap
subjects:
  - kind: ServiceAccount
    name: stacktap
    namespace: kube-system
