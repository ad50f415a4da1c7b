# The output of:
#   findling submit s3://photos/survey s3://results/survey.zarr \
#     --image registry.example.com/findling:0.1.0 --namespace findling \
#     --service-account findling --secret findling-storage --workers 8 --worker-cpus 4 --dry-run
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: findling-survey-deae29b4
  labels:
    app.kubernetes.io/name: findling
    app.kubernetes.io/managed-by: findling
  annotations:
    findling/store: s3://results/survey.zarr
  namespace: findling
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
  labels:
    app.kubernetes.io/name: findling
    app.kubernetes.io/managed-by: findling
  annotations:
    findling/store: s3://results/survey.zarr
  namespace: findling
spec:
  job:
    spec:
      containers:
      - name: runner
        image: registry.example.com/findling:0.1.0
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
        resources:
          requests:
            cpu: '1'
            memory: 4Gi
          limits:
            cpu: '1'
            memory: 4Gi
        terminationMessagePolicy: FallbackToLogsOnError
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
        envFrom:
        - secretRef:
            name: findling-storage
      volumes:
      - name: tmp
        emptyDir: {}
      - name: tls
        secret:
          secretName: findling-survey-deae29b4-tls
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: findling
      restartPolicy: Never
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        karpenter.sh/do-not-disrupt: 'true'
  cluster:
    spec:
      scheduler:
        spec:
          containers:
          - name: scheduler
            image: registry.example.com/findling:0.1.0
            command:
            - dask
            - scheduler
            args:
            - --protocol=tls
            - --dashboard-address=127.0.0.1:8787
            resources:
              requests:
                cpu: '1'
                memory: 2Gi
              limits:
                cpu: '1'
                memory: 2Gi
            terminationMessagePolicy: FallbackToLogsOnError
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
          volumes:
          - name: tmp
            emptyDir: {}
          - name: tls
            secret:
              secretName: findling-survey-deae29b4-tls
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            seccompProfile:
              type: RuntimeDefault
          serviceAccountName: findling
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            karpenter.sh/do-not-disrupt: 'true'
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: findling-survey-deae29b4
            dask.org/component: scheduler
          ports:
          - name: tcp-comm
            port: 8786
          - name: http-dashboard
            port: 8787
      worker:
        replicas: 8
        spec:
          containers:
          - name: worker
            image: registry.example.com/findling:0.1.0
            command:
            - dask
            - worker
            args:
            - --nworkers=4
            - --memory-limit=2097483648
            - --nthreads=1
            - --no-dashboard
            - --worker-class=findling.cluster.servers.WorkerWithoutHttp
            resources:
              requests:
                cpu: '4'
                memory: 8Gi
              limits:
                cpu: '4'
                memory: 8Gi
            terminationMessagePolicy: FallbackToLogsOnError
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
            envFrom:
            - secretRef:
                name: findling-storage
          volumes:
          - name: tmp
            emptyDir: {}
          - name: tls
            secret:
              secretName: findling-survey-deae29b4-tls
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            seccompProfile:
              type: RuntimeDefault
          serviceAccountName: findling
---
apiVersion: batch/v1
kind: Job
metadata:
  name: findling-survey-deae29b4-keeper
  labels:
    app.kubernetes.io/name: findling
    app.kubernetes.io/managed-by: findling
  annotations:
    findling/store: s3://results/survey.zarr
  namespace: findling
spec:
  backoffLimit: 2147483647
  ttlSecondsAfterFinished: 0
  template:
    spec:
      containers:
      - name: keeper
        image: registry.example.com/findling:0.1.0
        command:
        - python
        - -m
        - findling.cluster.kubernetes.keeper
        args:
        - findling-survey-deae29b4
        resources:
          requests:
            cpu: '0.1'
            memory: 256Mi
          limits:
            cpu: '0.1'
            memory: 256Mi
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: tmp
        emptyDir: {}
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      restartPolicy: OnFailure
      serviceAccountName: findling-keeper
