# A job with eight workers of four CPUs, as findling renders it; a test keeps the two equal.
# `findling submit SOURCE STORE --image IMAGE --dry-run` prints your own, with a Secret that holds
# the job's key. That is left out here. To apply this file as it is, first make one:
#   python -m findling.cluster.credentials credentials.pem
#   kubectl create secret generic job-key -n findling --from-file=credentials.pem
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: findling-survey-deae29b4
  namespace: findling
  labels:
    app.kubernetes.io/name: findling
    app.kubernetes.io/managed-by: findling
  annotations:
    findling/store: s3://results/survey.zarr
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: findling-survey-deae29b4
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          dask.org/cluster-name: findling-survey-deae29b4
---
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: findling-survey-deae29b4
  namespace: findling
  labels:
    app.kubernetes.io/name: findling
    app.kubernetes.io/managed-by: findling
  annotations:
    findling/store: s3://results/survey.zarr
spec:
  job:
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        karpenter.sh/do-not-disrupt: 'true'
    spec:
      restartPolicy: Never
      containers:
      - name: runner
        command:
        - python
        - -m
        - findling.cluster.supervisor
        - '5'
        - findling
        args:
        - discover
        - --
        - s3://photos/survey
        - s3://results/survey.zarr
        env:
        - name: OMP_NUM_THREADS
          value: '1'
        - name: OPENBLAS_NUM_THREADS
          value: '1'
        - name: MKL_NUM_THREADS
          value: '1'
        - name: NUMBA_NUM_THREADS
          value: '1'
        - name: DASK_SCHEDULER_ADDRESS
          value: tls://findling-survey-deae29b4-scheduler:8786
        - name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION
          value: 'True'
        - name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE
          value: /opt/findling/tls/credentials.pem
        - name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT
          value: /opt/findling/tls/credentials.pem
        - name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY
          value: /opt/findling/tls/credentials.pem
        - name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT
          value: /opt/findling/tls/credentials.pem
        - name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY
          value: /opt/findling/tls/credentials.pem
        - name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT
          value: /opt/findling/tls/credentials.pem
        - name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY
          value: /opt/findling/tls/credentials.pem
        resources:
          requests:
            cpu: '1'
            memory: 4Gi
          limits:
            cpu: '1'
            memory: 4Gi
        terminationMessagePolicy: FallbackToLogsOnError
        image: registry.example.com/findling:0.1.0
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: tls
          mountPath: /opt/findling/tls
          readOnly: true
        envFrom:
        - secretRef:
            name: findling-storage
      volumes:
      - name: tmp
        emptyDir: {}
      - name: tls
        secret:
          secretName: job-key
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: findling
  cluster:
    spec:
      scheduler:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            karpenter.sh/do-not-disrupt: 'true'
        spec:
          containers:
          - name: scheduler
            command:
            - dask
            - scheduler
            args:
            - --protocol=tls
            - --dashboard-address=127.0.0.1:8787
            env:
            - name: DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL
              value: 60s
            - name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION
              value: 'True'
            - name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY
              value: /opt/findling/tls/credentials.pem
            ports:
            - name: tcp-comm
              containerPort: 8786
              protocol: TCP
            - name: http-dashboard
              containerPort: 8787
              protocol: TCP
            resources:
              requests:
                cpu: '1'
                memory: 2Gi
              limits:
                cpu: '1'
                memory: 2Gi
            image: registry.example.com/findling:0.1.0
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: tmp
              mountPath: /tmp
            - name: tls
              mountPath: /opt/findling/tls
              readOnly: true
          volumes:
          - name: tmp
            emptyDir: {}
          - name: tls
            secret:
              secretName: job-key
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            seccompProfile:
              type: RuntimeDefault
          serviceAccountName: findling
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: findling-survey-deae29b4
            dask.org/component: scheduler
          ports:
          - name: tcp-comm
            port: 8786
            targetPort: tcp-comm
            protocol: TCP
          - name: http-dashboard
            port: 8787
            targetPort: http-dashboard
            protocol: TCP
      worker:
        replicas: 8
        spec:
          containers:
          - name: worker
            command:
            - dask
            - worker
            args:
            - --nworkers=4
            - --memory-limit=2097483648
            - --nthreads=1
            - --no-dashboard
            - --worker-class=findling.cluster.servers.WorkerWithoutHttp
            env:
            - name: OMP_NUM_THREADS
              value: '1'
            - name: OPENBLAS_NUM_THREADS
              value: '1'
            - name: MKL_NUM_THREADS
              value: '1'
            - name: NUMBA_NUM_THREADS
              value: '1'
            - name: DASK_DISTRIBUTED__WORKER__MEMORY__TARGET
              value: 'False'
            - name: DASK_DISTRIBUTED__WORKER__MEMORY__SPILL
              value: 'False'
            - name: DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE
              value: 'False'
            - name: DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED
              value: 'False'
            - name: MALLOC_TRIM_THRESHOLD_
              value: '67108864'
            - name: MALLOC_MMAP_THRESHOLD_
              value: '16777216'
            - name: DASK_SCHEDULER_ADDRESS
              value: tls://findling-survey-deae29b4-scheduler:8786
            - name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION
              value: 'True'
            - name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT
              value: /opt/findling/tls/credentials.pem
            - name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY
              value: /opt/findling/tls/credentials.pem
            resources:
              requests:
                cpu: '4'
                memory: 8Gi
              limits:
                cpu: '4'
                memory: 8Gi
            image: registry.example.com/findling:0.1.0
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: tmp
              mountPath: /tmp
            - name: tls
              mountPath: /opt/findling/tls
              readOnly: true
            envFrom:
            - secretRef:
                name: findling-storage
          volumes:
          - name: tmp
            emptyDir: {}
          - name: tls
            secret:
              secretName: job-key
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            seccompProfile:
              type: RuntimeDefault
          serviceAccountName: findling
