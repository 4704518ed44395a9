"""Recognizes the errors with which the services' libraries say that they have no valid credentials."""

from __future__ import annotations

from tfd._storage.remote.retry import status_of

# By package and class, since the packages are optional.
_OUTAGES = {"google.TransportError", "botocore.MetadataRetrievalError"}
_LAPSES = {"google.GoogleAuthError", "botocore.NoCredentialsError", "botocore.CredentialRetrievalError"}
_LAPSES |= {"botocore.TokenRetrievalError", "botocore.SSOError", "botocore.LoginError"}
_S3_LAPSES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"}
_S3_LAPSES |= {"400"}  # All that S3 tells a HEAD request of an expired token.


def _causes(error: BaseException | None) -> list[BaseException]:
    found = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found


def _kinds(error: BaseException) -> set[str]:
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}


def token_outage(error: BaseException) -> BaseException | None:
    """Return the cause of an error that shows that a token server is down, if there is one."""
    causes = (each for each in _causes(error) if _kinds(each) & _OUTAGES or getattr(each, "retryable", False))
    return next(causes, None)


def is_lapse(error: BaseException) -> bool:
    """Return whether credentials have ended or cannot be had. A refusal of one file is no such case."""
    kinds, status = _kinds(error), status_of(error)
    if "botocore.ClientError" in _kinds(cause := error.__cause__ or error):
        asked, code = vars(cause)["operation_name"], vars(cause)["response"].get("Error", {}).get("Code")
        return code in _S3_LAPSES or asked.startswith(("AssumeRole", "GetRoleCredentials"))
    if "azure.ClientAuthenticationError" in kinds:
        return status not in (401, 403)  # Those are also how Blob Storage refuses a file.
    return bool(kinds & _LAPSES) or ("gcsfs.HttpError" in kinds and status == 401)
