"""An SFTP server and an FTP server on loopback. Each serves one folder."""

import contextlib
import functools
import os
import socket
import threading

import paramiko
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

PASSWORD = "dummy-password-for-tests"


class _Served:
    """`options` are the `storage_options` that reach it. `put` and `get` bypass the server."""

    def url(self, name=""):
        return f"{self.protocol}://127.0.0.1:{self.port}/{name}"

    def put(self, name, data):
        """Store `data`, and return its URL."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
        return self.url(name)

    def get(self, name):
        return (self.folder / name).read_bytes()

    def __enter__(self):
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == PASSWORD else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, channel):
        return paramiko.OPEN_SUCCEEDED


def _answering(method):
    """Give a method the local path, and turn its outcome into an SFTP status."""

    @functools.wraps(method)
    def call(self, path, *arguments):
        try:
            result = method(self, self.folder / path.lstrip("/"), *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return call


class _Folder(paramiko.SFTPServerInterface):
    def __init__(self, server, folder):
        self.folder = folder

    @_answering
    def list_folder(self, path):
        return [paramiko.SFTPAttributes.from_stat(each.lstat(), each.name) for each in path.iterdir()]

    @_answering
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(path.stat())

    @_answering
    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        mode = "wb" if flags & os.O_WRONLY else "rb"
        handle.readfile = handle.writefile = os.fdopen(os.open(path, flags, 0o666), mode)
        return handle

    @_answering
    def remove(self, path):
        path.unlink()

    @_answering
    def rename(self, path, target):
        os.link(path, self.folder / target.lstrip("/"))  # As in OpenSSH, a name that is taken is a failure.
        path.unlink()

    @_answering
    def posix_rename(self, path, target):
        path.replace(self.folder / target.lstrip("/"))

    @_answering
    def mkdir(self, path, attributes):
        path.mkdir()

    @_answering
    def rmdir(self, path):
        path.rmdir()


class Sftp(_Served):
    protocol = "sftp"

    def __init__(self, folder):
        self.folder, self._transports = folder, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.options = {"username": "u", "password": PASSWORD, "allow_agent": False, "look_for_keys": False}

    def _serve(self):
        key = paramiko.ECDSAKey.generate()
        with contextlib.suppress(OSError):  # The listener has been closed.
            while True:
                connection = self._listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Folder, self.folder)
                transport.start_server(threading.Event(), _Login())

    def drop_connections(self):
        while self._transports:
            self._transports.pop().close()

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_connections()


class Ftp(_Served):
    protocol = "ftp"

    def __init__(self, folder):
        self.folder, self._stopped, self._clients = folder, False, []
        users = DummyAuthorizer()
        users.add_user("u", PASSWORD, str(folder), perm="elradfmw")
        settings = {"authorizer": users, "auth_failed_timeout": 0}
        settings["on_connect"] = lambda handler: self._clients.append(handler.socket)
        self._server = FTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), settings), IOLoop())
        self.port = self._server.address[1]
        self.options = {"username": "u", "password": PASSWORD}

    def _serve(self):
        while not self._stopped:
            self._server.ioloop.loop(timeout=0.01, blocking=False)
        self._server.close_all()

    def drop_connections(self):
        while self._clients:
            with contextlib.suppress(OSError):
                self._clients.pop().shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self._stopped = True
        self._thread.join()
