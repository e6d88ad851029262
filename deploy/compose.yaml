# An engine, its sidecar and a control server. Run this command in this folder:
#   ENGINEWATCH_TOKEN=$(openssl rand -hex 24) docker compose up --build
# Open port 9470 of this machine, and sign in with the token that this command prints:
#   docker compose exec server cat /var/lib/enginewatch/server.db.admin-token
x-enginewatch: &enginewatch
  build: {context: .., dockerfile: deploy/Containerfile}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  environment:
    ENGINEWATCH_TOKEN: ${ENGINEWATCH_TOKEN:?set it to a long random string}

services:
  engine:
    image: ollama/ollama
    # The script copies the engine's output to the container's log and to a file, which is rotated
    # every 500,000 lines. A full disk ends the file copy, not the engine. A container ends with its
    # first process, so the script waits for the engine's last lines before it exits.
    entrypoint:
      - bash
      - -c
      - |
        exec 4>&1 3> >(tee -p /dev/fd/5 5>&1 >&4 | split -l 500000 --filter \
          'cd /var/log/engine && { mv -f engine.log engine.log.1 2>/dev/null; cat > engine.log; }')
        copier=$$!
        trap '[ "$$engine" ] || exit 143; kill -TERM $$engine 2>/dev/null' TERM INT
        "$$@" >&3 2>&3 3>&- 4>&- &
        engine=$$!
        exec 3>&-
        while kill -0 $$engine 2>/dev/null; do wait $$engine; done
        wait $$engine
        status=$$?
        timeout 5 tail --pid=$$copier --sleep-interval=0.05 -f /dev/null
        exit $$status
      - copy-output
    command: [ollama, serve]
    environment:
      OLLAMA_NO_CLOUD: "1"
    ports: ["127.0.0.1:11434:11434"]
    volumes: ["models:/root/.ollama", "logs:/var/log/engine"]
    restart: unless-stopped
    # gpus: all

  sidecar:
    <<: *enginewatch
    command:
      - run
      - --log=/var/log/engine/engine.log
      - --engine-url=http://engine:11434
      - --control-url=http://server:9470
      - --listen=0.0.0.0:9477
    volumes: ["logs:/var/log/engine:ro", "sidecar:/var/lib/enginewatch"]
    # gpus: all

  server:
    <<: *enginewatch
    command: [server, --listen=0.0.0.0:9470]
    ports: ["127.0.0.1:9470:9470"]
    volumes: ["server:/var/lib/enginewatch"]

volumes: {models: {}, logs: {}, sidecar: {}, server: {}}
