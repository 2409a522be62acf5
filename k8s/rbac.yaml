# The minimum permissions for launchpad in one namespace:
#
#   kubectl --namespace NAMESPACE apply -f k8s/rbac.yaml
#   kubectl --namespace NAMESPACE create rolebinding NAME --role launchpad-user --user NAME
#
# A user with the built-in `edit` role has all of launchpad-user already.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: launchpad-user
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [services, secrets]
    verbs: [create, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, delete]
  # create: the dry run before a submit, and the pod that reads an ended run's directory.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  # status, logs, stacks and the rest run in a pod. A WebSocket needs both verbs.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
# For `--service-account launchpad`. A Job replaces no pod that has not ended, and a pod on a dead
# node never ends, so the job's other pods mark it as failed. RBAC cannot narrow this to one
# Job: code that runs under this account can do the same to any pod of the namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: launchpad
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: launchpad-pod
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: launchpad-pod
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: launchpad-pod}
subjects:
  - {kind: ServiceAccount, name: launchpad}
