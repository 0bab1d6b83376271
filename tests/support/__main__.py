"""`python -m tests.support COMMAND...` runs a command beside one Kafka, Redis and MySQL.

The processes of a parallel pytest then share them, and start none of their own.
"""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

from tests.support.servers import QUICK_JAVA, Servers

os.environ.setdefault("JAVA_TOOL_OPTIONS", QUICK_JAVA)
with TemporaryDirectory() as folder, Servers(folder) as servers:
    os.environ["ADFLOW_TEST_KAFKA"] = servers.kafka
    os.environ["ADFLOW_TEST_REDIS"] = servers.redis_url
    os.environ["ADFLOW_TEST_MYSQL"] = servers.mysql_url
    code = subprocess.call(sys.argv[1:])
sys.exit(code)
