BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0005');
CREATE TABLE alerts (
	worker VARCHAR(128) NOT NULL, 
	topic VARCHAR(32) NOT NULL, 
	opened DOUBLE NOT NULL, 
	cleared DOUBLE, 
	told BOOLEAN NOT NULL, 
	trouble TEXT NOT NULL, subject TEXT, sent_cause TEXT, changed DOUBLE, 
	PRIMARY KEY (worker, topic)
);
INSERT INTO "alerts" VALUES('sim-box','health',1.79868057971529722214e+09,NULL,1,'{"state":"failed","cause":"oom by memory.gpu-serving","kind":"oom","reason":"oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"A batch needed more GPU memory than was free. Lower --gpu-memory-utilization to leave more headroom. Lower --max-num-seqs or --max-num-batched-tokens.","evidence":["EngineCore encountered a fatal error.","OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."],"since":1798680579.54826}','{"worker":"sim-box","host":"gpu-host","model":"simulated/chat-7b","engine":"vLLM simulated","engine_version":"simulated"}','"oom by memory.gpu-serving"',NULL);
CREATE TABLE box_tokens (
	id VARCHAR(32) NOT NULL, 
	worker VARCHAR(128) NOT NULL, 
	hash VARCHAR(64) NOT NULL, 
	created DOUBLE NOT NULL, last_used DOUBLE, 
	PRIMARY KEY (id), 
	UNIQUE (hash)
);
CREATE TABLE curves (
	worker VARCHAR(128) NOT NULL, 
	runs TEXT NOT NULL, 
	PRIMARY KEY (worker)
);
INSERT INTO "curves" VALUES('sim-box','[{"output_tokens_per_second":405.993,"images_per_second":null,"embeddings_per_second":null,"concurrency":1,"rate":null,"succeeded":3,"failed":0,"errors":{},"duration":0.4729,"requests_per_second":6.34365,"prompt_tokens_per_second":1623.97,"goodput":6.34365,"client_bound":false,"ttft":{"count":3,"sum":0.0636323,"mean":0.0212108,"p50":0.0210016,"p90":0.0217778,"p95":0.0217778,"p99":0.0217778},"tpot":{"count":3,"sum":0.0064608,"mean":0.0021536,"p50":0.0021486,"p90":0.0021768,"p95":0.0021768,"p99":0.0021768},"itl":{"count":189,"sum":0.4070279,"mean":0.0021536,"p50":0.0022365,"p90":0.0025022,"p95":0.0027125,"p99":0.0036745},"e2e":{"count":3,"sum":0.4712958,"mean":0.1570986,"p50":0.1565609,"p90":0.1581869,"p95":0.1581869,"p99":0.1581869}},{"output_tokens_per_second":697.629,"images_per_second":null,"embeddings_per_second":null,"concurrency":2,"rate":null,"succeeded":4,"failed":0,"errors":{},"duration":0.367,"requests_per_second":10.9005,"prompt_tokens_per_second":2790.52,"goodput":10.9005,"client_bound":false,"ttft":{"count":4,"sum":0.0847315,"mean":0.0211829,"p50":0.0210543,"p90":0.0226378,"p95":0.0226378,"p99":0.0226378},"tpot":{"count":4,"sum":0.0099844,"mean":0.0024961,"p50":0.0025494,"p90":0.0025992,"p95":0.0025992,"p99":0.0025992},"itl":{"count":252,"sum":0.6290184,"mean":0.0024961,"p50":0.002277,"p90":0.0032803,"p95":0.0035256,"p99":0.0177416},"e2e":{"count":4,"sum":0.7143592,"mean":0.1785898,"p50":0.1834689,"p90":0.1849335,"p95":0.1849335,"p99":0.1849335}},{"output_tokens_per_second":920.359,"images_per_second":null,"embeddings_per_second":null,"concurrency":3,"rate":null,"succeeded":6,"failed":0,"errors":{},"duration":0.4172,"requests_per_second":14.3806,"prompt_tokens_per_second":3681.44,"goodput":14.3806,"client_bound":false,"ttft":{"count":6,"sum":0.1355232,"mean":0.0225872,"p50":0.0219954,"p90":0.024001,"p95":0.024001,"p99":0.024001},"tpot":{"count":6,"sum":0.0168685,"mean":0.0028114,"p50":0.0029467,"p90":0.0030189,"p95":0.0030189,"p99":0.0030189},"itl":{"count":378,"sum":1.0627168,"mean":0.0028114,"p50":0.0024555,"p90":0.0039109,"p95":0.0047523,"p99":0.0182336},"e2e":{"count":6,"sum":1.2000514,"mean":0.2000086,"p50":0.2081572,"p90":0.212146,"p95":0.212146,"p99":0.212146}},{"output_tokens_per_second":1103.78,"images_per_second":null,"embeddings_per_second":null,"concurrency":4,"rate":null,"succeeded":8,"failed":0,"errors":{},"duration":0.4639,"requests_per_second":17.2466,"prompt_tokens_per_second":4415.14,"goodput":17.2466,"client_bound":false,"ttft":{"count":8,"sum":0.1744977,"mean":0.0218122,"p50":0.0212992,"p90":0.0248986,"p95":0.0248986,"p99":0.0248986},"tpot":{"count":8,"sum":0.02513,"mean":0.0031413,"p50":0.003353,"p90":0.0033837,"p95":0.0033837,"p99":0.0033837},"itl":{"count":504,"sum":1.5831909,"mean":0.0031413,"p50":0.0023704,"p90":0.0036721,"p95":0.0045188,"p99":0.0197125},"e2e":{"count":8,"sum":1.7590534,"mean":0.2198817,"p50":0.2331571,"p90":0.2380915,"p95":0.2380915,"p99":0.2380915}}]');
CREATE TABLE deliveries (
	number INTEGER NOT NULL, 
	webhook VARCHAR(64) NOT NULL, 
	created DOUBLE NOT NULL, 
	due DOUBLE NOT NULL, 
	attempts INTEGER NOT NULL, 
	notice TEXT NOT NULL, 
	PRIMARY KEY (number)
);
INSERT INTO "deliveries" VALUES(1,'a94bb7e849462697b6ee9a325910ac55b9f17d1b07fc758dbd47e6065d1616c3',1.79868058022293162345e+09,1.79868058734690141678e+09,3,'{"id":"bdbaf762e839d1d2","status":"firing","time":1798680580.2229316,"text":"sim-box is failed: oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB. Try: A batch needed more GPU memory than was free. Lower --gpu-memory-utilization to leave more headroom. Lower --max-num-seqs or --max-num-batched-tokens.\nDetails of sim-box: host gpu-host, model simulated/chat-7b, vLLM simulated, since 2026-12-31 01:29:39 UTC.\nEvidence: EngineCore encountered a fatal error.\nEvidence: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.\nhttp://127.0.0.1:45867/workers/sim-box","groups":[{"summary":"sim-box: oom","state":"failed","kind":"oom","reason":"oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"A batch needed more GPU memory than was free. Lower --gpu-memory-utilization to leave more headroom. Lower --max-num-seqs or --max-num-batched-tokens.","workers":["sim-box"],"first":1798680579.7152972,"last":1798680579.7152972,"evidence":["EngineCore encountered a fatal error.","OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."],"cause":"oom by memory.gpu-serving","count":1,"members":[],"model":null,"began_earlier":false}],"alerts":[{"worker":"sim-box","state":"failed","kind":"oom","cause":"oom by memory.gpu-serving","reason":"oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"A batch needed more GPU memory than was free. Lower --gpu-memory-utilization to leave more headroom. Lower --max-num-seqs or --max-num-batched-tokens.","evidence":["EngineCore encountered a fatal error.","OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."],"since":1798680579.54826,"url":"http://127.0.0.1:45867/workers/sim-box","host":"gpu-host","model":"simulated/chat-7b","engine":"vLLM simulated","engine_version":"simulated","gpu":null,"labels":{},"previous_cause":null,"ending":null}],"alerts_omitted":0}');
CREATE TABLE epochs (
	worker VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, digest TEXT, recalibrate VARCHAR(32), retired DOUBLE, recalibrate_time DOUBLE, token_revoked DOUBLE, 
	PRIMARY KEY (worker, epoch)
);
INSERT INTO "epochs" VALUES('sim-box','cc4c58e124d16553',46,'{"time":1798680583.545731,"began":1798680495.134179,"host":"gpu-host","health":{"state":"failed","reason":"oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."},"sent":1798680583.548904,"since":1798680579.54826,"failures":[1798680579.54826,1798680583.548904],"calibrated":1798680507.2897968,"trouble":{"state":"failed","cause":"oom by memory.gpu-serving","kind":"oom","reason":"oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"A batch needed more GPU memory than was free. Lower --gpu-memory-utilization to leave more headroom. Lower --max-num-seqs or --max-num-batched-tokens.","evidence":["EngineCore encountered a fatal error.","OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."],"since":1798680579.54826},"backend":"vllm","engine_version":"simulated","model":"simulated/chat-7b","served_model":"simulated/chat-7b","starts":1,"load":{"running":0,"waiting":0,"kv_usage":0.0,"output_tokens_per_second":36.0},"demand":{"requests_per_second":null,"output_tokens_per_second":null},"totals":[357,10113,74],"p95":0.2483089,"errors":1,"price_per_hour":2.0,"rating":{"rate":1103.78,"concurrency":4,"spread":0.0048,"limited_by":"engine_concurrency","time":1798680507.2257016,"engine_version":"simulated","twins":"a9515bab96cd"},"ratings":[{"rate":1103.78,"concurrency":4,"spread":0.0048,"limited_by":"engine_concurrency","time":1798680507.2257016,"engine_version":"simulated","twins":"a9515bab96cd"}],"curve":804586946,"histograms":[29978009,1428.0],"clues":{"cpus":2,"cpu_usage":0.055},"cannot_estimate":true,"minute":29978009,"earlier_errors":0.0}',NULL,NULL,NULL,NULL);
CREATE TABLE events (
	worker VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, 
	kind VARCHAR(32) NOT NULL, 
	time DOUBLE NOT NULL, 
	text TEXT NOT NULL, cause TEXT, hint TEXT, evidence TEXT, 
	PRIMARY KEY (worker, epoch, sequence, kind)
);
INSERT INTO "events" VALUES('sim-box','cc4c58e124d16553',1,'start',1798680495.1372,'start 1',NULL,NULL,NULL);
INSERT INTO "events" VALUES('sim-box','cc4c58e124d16553',1,'ready',1798680495.1372,'ready after 0 s (config 0 s, weights 0 s, warmup 0 s)',NULL,NULL,NULL);
INSERT INTO "events" VALUES('sim-box','cc4c58e124d16553',1,'health',1798680495.1372,'calibrating: a load test is measuring the engine''s capacity',NULL,NULL,NULL);
INSERT INTO "events" VALUES('sim-box','cc4c58e124d16553',7,'calibration',1.79868050728979682927e+09,'sustains 1,104 output tokens/s ±0.5% at concurrency 4 (256 tokens in, 64 out); the engine admits no more requests',NULL,NULL,NULL);
INSERT INTO "events" VALUES('sim-box','cc4c58e124d16553',8,'health',1.79868050729750084872e+09,'ok: serving',NULL,NULL,NULL);
INSERT INTO "events" VALUES('sim-box','cc4c58e124d16553',44,'health',1798680579.54826,'failed: oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.',NULL,NULL,NULL);
CREATE TABLE histograms (
	worker VARCHAR(128) NOT NULL, 
	logged TEXT NOT NULL, 
	scraped TEXT NOT NULL, 
	PRIMARY KEY (worker)
);
INSERT INTO "histograms" VALUES('sim-box','{}','{"ttft":{"buckets":[[0.0,0.001,0],[0.001,0.005,284],[0.005,0.01,5],[0.01,0.025,47],[0.025,0.05,1],[0.05,0.1,14],[0.1,0.25,2],[0.25,0.5,1],[0.5,1.0,3],[1.0,2.5,0],[2.5,5.0,0],[5.0,10.0,0],[10.0,20.0,0],[20.0,40.0,0],[40.0,80.0,0],[80.0,null,0]],"sum":5.579299939999601},"e2e":{"buckets":[[0.0,0.001,0],[0.001,0.005,0],[0.005,0.01,2],[0.01,0.025,0],[0.025,0.05,283],[0.05,0.1,0],[0.1,0.25,55],[0.25,0.5,13],[0.5,1.0,4],[1.0,2.5,0],[2.5,5.0,0],[5.0,10.0,0],[10.0,20.0,0],[20.0,40.0,0],[40.0,80.0,0],[80.0,null,0]],"sum":30.91151245199626},"queue":{"buckets":[[0.0,0.001,280],[0.001,0.005,60],[0.005,0.01,2],[0.01,0.025,12],[0.025,0.05,0],[0.05,0.1,0],[0.1,0.25,1],[0.25,0.5,1],[0.5,1.0,1],[1.0,2.5,0],[2.5,5.0,0],[5.0,10.0,0],[10.0,20.0,0],[20.0,40.0,0],[40.0,80.0,0],[80.0,null,0]],"sum":1.5326523829990037},"tpot":{"buckets":[[0.0,0.001,0],[0.001,0.005,351],[0.005,0.01,4],[0.01,0.025,2],[0.025,0.05,0],[0.05,0.1,0],[0.1,0.25,0],[0.25,0.5,0],[0.5,1.0,0],[1.0,2.5,0],[2.5,5.0,0],[5.0,10.0,0],[10.0,20.0,0],[20.0,40.0,0],[40.0,80.0,0],[80.0,null,0]],"sum":0.8649026891669619}}');
CREATE TABLE history (
	worker VARCHAR(128) NOT NULL, 
	minute BIGINT NOT NULL, 
	point TEXT NOT NULL, 
	PRIMARY KEY (worker, minute)
);
INSERT INTO "history" VALUES('sim-box',29978008,'{"time":1798680539.6874926,"epoch":"cc4c58e124d16553","phase":"ready","health":"ok","requests":{"finished":205,"prompt_tokens":36656,"output_tokens":7073,"calibration":74,"embeddings":0},"load":{"running":0,"waiting":0,"kv_usage":0.0,"output_tokens_per_second":80.4},"errors":{},"demand":{"requests_per_second":2.1141,"output_tokens_per_second":42.408},"load_is_calibration":false,"model":"simulated/chat-7b","figures":{"requests_per_second":4.0148,"failures_per_second":0,"preemptions_per_second":0,"prompt_tokens_per_second":12.045,"output_tokens_per_second":80.297,"error_ratio":0.0,"errors_per_minute":0,"mean_prompt_tokens":3.0,"mean_output_tokens":20.0,"running":0.099645,"waiting":0.0,"kv_usage":0.000083029,"latency":{"e2e":{"count":61,"mean":0.044110845,"p50":0.043718,"p95":0.047675,"p99":0.047675,"approximate":true},"queue":{"count":61,"mean":0.000462284,"p50":0.00040617,"p95":0.00084831,"p99":0.0015558,"approximate":true},"ttft":{"count":61,"mean":0.003420425,"p50":0.0032494,"p95":0.0044005,"p99":0.0044005,"approximate":true},"tpot":{"count":61,"mean":0.002141601,"p50":0.0021531,"p95":0.0027324,"p99":0.0029158,"approximate":true}}}}');
INSERT INTO "history" VALUES('sim-box',29978009,'{"time":1798680583.548904,"epoch":"cc4c58e124d16553","phase":"failed","health":"failed","requests":{"finished":357,"prompt_tokens":37112,"output_tokens":10113,"calibration":74,"embeddings":0},"load":{"running":0,"waiting":0,"kv_usage":0.0,"output_tokens_per_second":36.0},"errors":{"oom":1},"demand":{"requests_per_second":null,"output_tokens_per_second":null},"load_is_calibration":false,"model":"simulated/chat-7b","figures":{"errors_per_minute":1.0,"running":0,"waiting":0,"kv_usage":0.0}}');
CREATE TABLE incidents (
	worker VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	number BIGINT NOT NULL, 
	time DOUBLE NOT NULL, 
	kind TEXT NOT NULL, 
	fatal BOOLEAN NOT NULL, 
	count BIGINT NOT NULL, 
	historical BOOLEAN NOT NULL, 
	message TEXT NOT NULL, 
	hint TEXT NOT NULL, 
	evidence TEXT NOT NULL, rule TEXT, cause TEXT, last_time DOUBLE, 
	PRIMARY KEY (worker, epoch, number)
);
INSERT INTO "incidents" VALUES('sim-box','cc4c58e124d16553',1,1.79868057954776573185e+09,'oom',1,1,0,'OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.','A batch needed more GPU memory than was free. Lower --gpu-memory-utilization to leave more headroom. Lower --max-num-seqs or --max-num-batched-tokens.','["EngineCore encountered a fatal error.","OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."]','memory.gpu-serving','oom by memory.gpu-serving',1.79868057954776573185e+09);
CREATE TABLE outages (
	name VARCHAR(32) NOT NULL, 
	began DOUBLE NOT NULL, 
	ended DOUBLE NOT NULL, 
	PRIMARY KEY (name)
);
CREATE TABLE own_tokens (
	role VARCHAR(16) NOT NULL, 
	token TEXT NOT NULL, 
	PRIMARY KEY (role)
);
CREATE TABLE pending_rollups (
	step INTEGER NOT NULL, 
	start BIGINT NOT NULL, 
	done_through VARCHAR(128) NOT NULL, 
	PRIMARY KEY (step, start)
);
INSERT INTO "pending_rollups" VALUES(60,1798680540,'');
INSERT INTO "pending_rollups" VALUES(900,1798679700,'');
CREATE TABLE rollups (
	scope VARCHAR(16) NOT NULL, 
	name TEXT NOT NULL, 
	step INTEGER NOT NULL, 
	start BIGINT NOT NULL, 
	figures TEXT NOT NULL, 
	PRIMARY KEY (scope, name, step, start)
);
INSERT INTO "rollups" VALUES('model','simulated/chat-7b',60,1798680480,'{"requests_per_second":4.0148,"failures_per_second":0.0,"preemptions_per_second":0.0,"prompt_tokens_per_second":12.045,"output_tokens_per_second":80.297,"error_ratio":0.0,"errors_per_minute":0.0,"mean_prompt_tokens":3.0,"mean_output_tokens":20.0,"running":0.099645,"waiting":0.0,"kv_usage":0.000083,"latency":{"e2e":{"count":61.0,"mean":0.044110845,"p50":0.043718,"p95":0.047675,"p99":0.047675,"approximate":true},"queue":{"count":61.0,"mean":0.000462284,"p50":0.00040617,"p95":0.00084831,"p99":0.0015558,"approximate":true},"ttft":{"count":61.0,"mean":0.003420425,"p50":0.0032494,"p95":0.0044005,"p99":0.0044005,"approximate":true},"tpot":{"count":61.0,"mean":0.002141601,"p50":0.0021531,"p95":0.0027324,"p99":0.0029158,"approximate":true}}}');
CREATE TABLE silences (
	id VARCHAR(32) NOT NULL, 
	"match" TEXT NOT NULL, 
	until DOUBLE NOT NULL, 
	comment TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE switches (
	name VARCHAR(32) NOT NULL, 
	PRIMARY KEY (name)
);
CREATE TABLE "workers" (
	id VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, 
	first_seen DOUBLE NOT NULL, 
	last_seen DOUBLE NOT NULL, 
	report_interval DOUBLE NOT NULL, 
	status TEXT NOT NULL, retired DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "workers" VALUES('sim-box','cc4c58e124d16553',46,1.79868049513720035552e+09,1.79868058354890441889e+09,2.0,'{"engine_version":"simulated","model":"simulated/chat-7b","served_model":"simulated/chat-7b","backend":"vllm","phase":"failed","starts":1,"startup":{"stage":null,"waiting_on":[],"seconds":0.0,"progress":null,"ranks":1,"stages":[{"name":"config","seconds":0.0},{"name":"weights","seconds":0.0},{"name":"warmup","seconds":0.0}]},"capacity":{"kv_tokens":16384,"context_tokens":4096,"prefill_tokens":2048,"concurrency":4},"load":{"running":0,"waiting":0,"kv_usage":0.0,"output_tokens_per_second":36.0},"requests":{"finished":357,"prompt_tokens":37112,"output_tokens":10113,"calibration":74,"embeddings":0},"latency":{"e2e":{"count":357,"sum":30.911512452,"mean":0.08658687,"p50":0.0431367,"p90":0.212795,"p95":0.2483089,"p99":0.6744559,"approximate":true},"queue":{"count":357,"sum":1.532652383,"mean":0.004293144,"p50":0.0003901,"p90":0.002685,"p95":0.0034133,"p99":0.0187438,"approximate":true},"ttft":{"count":357,"sum":5.57929994,"mean":0.015628291,"p50":0.0033026,"p90":0.0194414,"p95":0.0570327,"p99":0.3484571,"approximate":true},"tpot":{"count":357,"sum":0.864902689,"mean":0.002422697,"p50":0.002326,"p90":0.0033868,"p95":0.0035194,"p99":0.00698,"approximate":true},"time_per_token":null},"errors":{"oom":1},"failure":{"kind":"oom","message":"OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"A batch needed more GPU memory than was free. Lower --gpu-memory-utilization to leave more headroom. Lower --max-num-seqs or --max-num-batched-tokens.","evidence":["EngineCore encountered a fatal error.","OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."],"rule":"memory.gpu-serving","line":null},"lines":{"read":372,"unreadable":0,"oversized":0,"gaps":0},"settings":{},"advice":[],"flags":{},"restart_changes":[],"preemptions":0,"id":"sim-box","agent_version":"0.1.0","labels":{},"host":{"name":"gpu-host","cpus":2,"memory_total":25273532416,"memory_available":24569217024,"cpu_usage":0.055,"disk_total":270553174016,"disk_free":76963778560},"gpus":null,"process":{"pid":31625,"processes":3,"cpu_cores":0.09,"memory":196685824},"gpu_probes":[],"price_per_hour":2.0,"advertise_url":null,"health":{"state":"failed","reason":"oom: OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."},"catching_up":false,"calibration":{"runs":[],"sustained":{"output_tokens_per_second":1103.78,"images_per_second":null,"embeddings_per_second":null,"concurrency":4,"limited_by":"engine_concurrency","repeats":[1103.78,1104.06,1094.84],"spread":0.0048,"prompt_tokens_per_second":4415.14,"lower_bound":false,"noisy":false},"error":null,"model":"simulated/chat-7b","workload":{"input_tokens":256,"output_tokens":64},"time":1798680507.2257016,"fingerprint":"2d57b1a355d44a9f","stale":false,"slo_ttft":null,"slo_tpot":null,"throttle_reasons":[],"setup":{"backend":"vllm","engine_version":"simulated","host":"gpu-host","flags":{},"limits":{"context_tokens":4096,"concurrency":4,"kv_tokens":16384},"options":{}},"performance":{"costs":{"delay":0.0039265,"step":0.0019951,"request":0.0011455,"prefill_token":0.000056129,"attention":5.253e-9,"sequence":0.00014753,"cached_token":5.9074e-8},"uncertainty":[[0.0003874,0.0,0.0,0.0,0.0,0.0,0.0],[-0.00012868,8.5162e-6,0.0,0.0,0.0,0.0,0.0],[-0.00039737,-0.000013276,0.00042371,0.0,0.0,0.0,0.0],[-0.00026421,4.865e-6,-0.0001927,4.904e-7,0.0,0.0,0.0],[0.00068984,-0.000012962,0.00064817,-2.2253e-6,1.2478e-9,0.0,0.0],[-0.00038764,-0.000013907,-0.00080096,1.9585e-6,-1.0342e-9,0.000010998,0.0],[0.00052855,-6.4946e-6,0.00070989,-1.8988e-6,9.2986e-10,-5.2243e-6,6.774e-9]],"model_error":0.151,"slots":4,"kv_tokens":16384,"context_tokens":4096,"batch_tokens":null,"largest_batch":4}},"calibration_note":"Calibration is waiting for the engine to serve.","load_is_calibration":false,"last_request":null,"sources":{"capacity.kv_tokens":"log","capacity.context_tokens":"log","capacity.prefill_tokens":"log","capacity.concurrency":"log","load.running":"log","load.waiting":"log","load.kv_usage":"log","load.output_tokens_per_second":"log","requests.finished":"log","requests.prompt_tokens":"metrics","requests.output_tokens":"metrics","requests.embeddings":"log","latency.e2e":"metrics","latency.queue":"metrics","latency.ttft":"metrics","latency.tpot":"metrics","latency.time_per_token":null},"warnings":[],"recent":null,"last_minute":null,"findings":[],"fails_most_requests":false,"estimate":null,"estimate_note":"The engine is not serving."}',NULL);
CREATE INDEX ix_history_minute ON history (minute);
CREATE INDEX ix_incidents_time ON incidents (time);
CREATE INDEX ix_events_time ON events (time);
CREATE INDEX ix_rollups_period ON rollups (step, start);
CREATE INDEX ix_workers_retired ON workers (retired);
CREATE INDEX ix_incidents_last_time ON incidents (last_time);
COMMIT;
