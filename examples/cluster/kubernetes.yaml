# One rank, with one GPU, in each pod of an Indexed Job. Put in your image and your volume, and make the token first:
#
#   kubectl create secret generic sluice --from-literal=token="$(openssl rand -hex 32)"
#
# This service gives the pods their names. Rank 0 is sluice-0.sluice.
apiVersion: v1
kind: Service
metadata:
  name: sluice
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: sluice
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sluice
spec:
  completionMode: Indexed
  completions: 4  # These two and WORLD_SIZE must be equal.
  parallelism: 4
  backoffLimit: 12  # How many lost pods are replaced. The others wait for the new one, and keep the snapshots.
  podFailurePolicy:
    rules:
      - action: FailJob  # Bad input (2) would only fail again, and a job that was stopped (75) must stay so.
        onExitCodes: {containerName: worker, operator: In, values: [2, 75]}
  template:
    spec:
      subdomain: sluice
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # To finish a step and save.
      containers:
        - name: worker
          image: your-image-with-sluice
          command: [sluice, worker, job.yaml]
          args: [failure.max_restarts=3]
          workingDir: /job
          env:
            - {name: WORLD_SIZE, value: "4"}
            - {name: MASTER_ADDR, value: sluice-0.sluice}
            - {name: MASTER_PORT, value: "29500"}
            - name: SLUICE_TOKEN
              valueFrom:
                secretKeyRef: {name: sluice, key: token}
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: job, mountPath: /job}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: job
          persistentVolumeClaim: {claimName: your-volume}
        - name: shared-memory
          emptyDir: {medium: Memory}
