# Makes the pods each other's peers. Add `components: [../peers]` to your overlay, and make their key:
#   kubectl create secret generic guarded-vllm --from-literal=node-key="$(openssl rand -hex 32)"
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: vllm
      spec:
        template:
          spec:
            containers:
              - name: vllm
                env:
                  # This Service is headless, so its name stands for every pod.
                  - {name: GUARDED_VLLM_GATEWAY_PEER, value: "http://guarded-vllm-status:8000"}
                  - name: GUARDED_VLLM_NODE_KEY
                    valueFrom:
                      secretKeyRef: {name: guarded-vllm, key: node-key}
                # The pod serves on until the Service has stopped sending it connections.
                lifecycle:
                  preStop:
                    exec: {command: [sleep, "10"]}
